"""What the ranks do in the tests. Each function takes its rank first."""

import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from integrations import tiny_models as tiny
from integrations.distributed.groups import PATIENCE
from typer.testing import CliRunner

import terrazzo as tz
from terrazzo.cli import app
from terrazzo.integrations.distributed import ParallelExperts, RankError, load_model, tensor_parallel
from terrazzo.integrations.distributed.ranks import Ranks
from terrazzo.integrations.torch import Experts
from terrazzo.integrations.torch.stored import StoredWeights


def held_bytes(model):
    owners = [each for each in model.modules() if isinstance(each, StoredWeights)]
    matrices = {
        id(matrix): matrix for each in owners for name in each.stored for matrix in [getattr(each, name)]
    }
    return sum(each.nbytes for each in matrices.values())


def answer(model, tokens, count=4, **options):
    """The logits of the prompt, and then those of each new token."""
    options |= {"max_new_tokens": count, "return_dict_in_generate": True, "output_logits": True}
    generated = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return torch.cat([model(tokens).logits, torch.stack(generated.logits, 1)], 1)


def split_model(rank, folder, scheme=None, dtype=torch.float32):
    model = load_model(folder, scheme, dtype)
    with mock.patch.object(tz.Graph, "replay", autospec=True, side_effect=tz.Graph.replay) as replay:
        logits = answer(model, tiny.TOKENS)
    modules = dict(model.named_modules())
    return {
        "logits": logits,
        "replays": replay.call_count,
        "bytes": held_bytes(model),
        "kinds": {
            name: type(each).__name__
            for name, each in modules.items()
            if type(each).__module__ == tensor_parallel.__name__
        },
        "schemes": {
            str(each.weight.scheme)
            for each in modules.values()
            if hasattr(getattr(each, "weight", None), "scheme")
        },
    }


def own_prompt(rank):
    return tiny.TOKENS[rank % 2 :, : 7 - 2 * rank]


def model_with_split_experts(rank, folder):
    model = load_model(folder, parallel="expert")
    return answer(model, own_prompt(rank), 3 + rank, synced_gpus=True), held_bytes(model)


def int8_logits(rank, folder):
    options = {"scheme": "mxfp4", "precision": "int8"}
    return [load_model(folder, parallel=each, **options)(tiny.TOKENS).logits for each in ("tensor", "expert")]


def expert_case(rank, seed, experts):
    """Some ranks have no tokens, and some slots are empty or repeat an expert."""
    generator = torch.Generator().manual_seed(10 * seed + rank)
    tokens = 0 if seed == 0 or (seed + rank) % 3 == 0 else int(torch.randint(1, 40, (), generator=generator))
    x, weights = (torch.randn(tokens, width, generator=generator) for width in (192, 3))
    return x, weights, torch.randint(-1, 2 if seed == 1 else experts, (tokens, 3), generator=generator)


def travelling_tokens(rank, parts, bounds, seeds):
    own = slice(*bounds[rank : rank + 2])
    stacks = [
        tz.QuantizedTensor(data.view(torch.float8_e4m3fn)[own], scale[own], "fp8-block128")
        for data, scale in parts
    ]
    layer = ParallelExperts(Experts(*stacks))
    x, weights, ids = torch.randn(2, 192), torch.rand(2, 3), torch.zeros(2, 3, dtype=torch.int64)
    for arguments, message in [
        ((x, weights, ids + (rank == 1) * bounds[-1]), f"holds {bounds[-1]} on rank 1"),
        ((x.half() if rank else x, weights, ids), "have the dtypes"),
        ((x, weights[:, rank:], ids[:, rank:]), "columns; they should agree"),
        ((x[:, :5], weights, ids), "x has shape"),
        ((x.clone().requires_grad_(), weights, ids), "x requires a gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*arguments)
    return [layer(*expert_case(rank, seed, bounds[-1])) for seed in seeds]


def sums(rank, sizes):
    return [Ranks(None).all_reduce(torch.arange(size * 2.0).view(2, size) * (rank + 1)) for size in sizes]


def mistakes(rank, folder, other, missing):
    with pytest.raises(RankError if rank == 0 else OSError, match=missing.name):
        load_model(missing if rank else folder)
    for arguments, options, message in [
        ((other if rank else folder,), {}, "checkpoint is .* on rank 0, but"),
        ((folder,), {"precision": "fast" if rank else "exact"}, "precision is exact on rank 0, but fast on"),
        ((folder,), {"parallel": "expert"}, "has no experts"),
        ((folder,), {"parallel": "pipeline"}, "parallel is 'pipeline'"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_model(*arguments, **options)

    model = load_model(folder)
    for tokens in (tiny.TOKENS + rank, tiny.TOKENS[:, rank:]):
        with pytest.raises(ValueError, match="ranks 0 and 1 called the model with different inputs"):
            model(tokens)
    with pytest.raises(IndexError, match="a token is 67"):
        model(torch.tensor([[1, tiny.VOCABULARY]]))
    with pytest.raises(ValueError, match="has no gradients"):
        model(inputs_embeds=torch.randn(1, 2, model.config.hidden_size).requires_grad_(), use_cache=False)
    with pytest.raises(ValueError, match="only a shard"):
        model.save_pretrained(missing)
    return model(tiny.TOKENS).logits


def silence(rank, folder, sign):
    """Rank 1 lives, but makes no call until rank 0 has given up."""
    group = dist.new_group()
    model = load_model(folder, group=group)
    if rank == 1:
        deadline = time.monotonic() + PATIENCE
        while not sign.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return None
    group.set_timeout(timedelta(seconds=0.5))
    try:
        with pytest.raises(RankError) as raised:
            model(tiny.TOKENS)
    finally:
        sign.touch()
    return str(raised.value)


def command(rank, arguments, last_sum=None):
    """Rank 1 is killed in the middle of a step, after `last_sum` sums."""
    total, calls = Ranks.all_reduce, []

    def mortal(*args, **kwargs):
        calls.append(None)
        if rank == 1 and len(calls) == last_sum:
            os.kill(os.getpid(), signal.SIGKILL)
        return total(*args, **kwargs)

    with mock.patch.object(Ranks, "all_reduce", mortal):
        result = CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr
