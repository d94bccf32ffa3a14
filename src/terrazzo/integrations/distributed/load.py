"""Loads one rank's shard of a model, and checks that the ranks agree on the model and on each call."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from terrazzo.integrations.distributed.agreement import agree, digest, fingerprint, reporting_failure
from terrazzo.integrations.distributed.cuts import Parallel, check_parallel
from terrazzo.integrations.distributed.plan import Plan
from terrazzo.integrations.distributed.ranks import Ranks
from terrazzo.integrations.transformers.adapter import accelerate
from terrazzo.integrations.transformers.layers import Precision
from terrazzo.integrations.transformers.load import fill, prepare


def load_model(
    name_or_folder: str | os.PathLike[str],
    scheme: str | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    precision: Precision = "exact",
    revision: str | None = None,
    parallel: Parallel = "tensor",
    group: dist.ProcessGroup | None = None,
) -> PreTrainedModel:
    """Load this rank's shard of a model. Every rank calls this, and then makes each call of the model.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face hub.
        scheme: Quantise a float checkpoint to this scheme while loading.
        dtype: The type of the activations.
        precision: "exact", "fast" or "int8", as in `terrazzo.ops.linear`.
        revision: A branch, tag or commit hash of the model on the hub.
        parallel: With "tensor", all ranks pass the same tokens and get the same logits; matrices and
            experts are split. With "expert", each rank passes tokens of its own; only experts are split.
        group: A process group that carries CPU tensors; by default, the one of all ranks.
    """
    ranks = Ranks(group)
    with reporting_failure(ranks):
        check_parallel(parallel)
        skeleton = prepare(name_or_folder, scheme, dtype, precision, revision)
        model, plan = skeleton.model, Plan(skeleton, ranks)
        settings = {"scheme": scheme, "dtype": dtype, "precision": precision, "parallel": parallel}
        checkpoint = fingerprint(skeleton.checkpoint)
        if ranks.count > 1:
            plan.split_tensors() if parallel == "tensor" else plan.split_experts()
        fill(skeleton, dtype, precision, plan.shards)
    agree(ranks, settings | {"checkpoint": checkpoint})

    for path, wrap in plan.wrappers.items():
        model.set_submodule(path, wrap(model.get_submodule(path)).eval())
    if ranks.count > 1:
        model.save_pretrained = _refuse_to_save  # type: ignore[method-assign]
        if parallel == "tensor":
            model.register_forward_pre_hook(partial(_require_same_call, ranks), with_kwargs=True)
    accelerate(model)
    return model


def _pieces(name: str, value: Any) -> Iterable[Any]:
    if isinstance(value, torch.Tensor):
        yield f"{name} {value.dtype} {value.shape}".encode()
        yield value.detach().flatten().contiguous().view(torch.uint8).numpy()
    elif isinstance(value, int):
        yield f"{name} {value}".encode()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _require_same_call(ranks: Ranks, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise if the ranks' inputs differ: sums would be nonsense, and gloo aborts on unequal sizes."""
    named = {str(place): each for place, each in enumerate(args)} | kwargs
    digests = ranks.all_gather_ints(
        digest(piece for name in sorted(named) for piece in _pieces(name, named[name]))
    )
    if others := [rank for rank, each in enumerate(digests) if each != digests[0]]:
        raise ValueError(
            f"ranks 0 and {others[0]} called the model with different inputs; with parallel='tensor' they "
            "should pass the same, and sample with the same torch.manual_seed"
        )


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("this rank holds only a shard of the model; save one from tz.load_model instead")
