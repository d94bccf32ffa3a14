"""The model and its options, which `generate`, `chat` and `serve` share."""

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from terrazzo.checkpoints.reader import Checkpoint
    from terrazzo.engine.engine import Engine
    from terrazzo.integrations.distributed.launch import Launch


@dataclass(frozen=True)
class ModelOptions:
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hugging Face hub name.")]
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")] = None
    scheme: Annotated[str | None, typer.Option(help="Quantise a float model while loading it.")] = None
    head_scheme: Annotated[str | None, typer.Option(help="Quantise the output matrix too.")] = None
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], typer.Option(help="Of activations.")] = (
        "float32"
    )
    precision: Annotated[Literal["exact", "fast", "int8"], typer.Option(help="Of matrix products.")] = "exact"
    kv_cache_dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "fp8"] | None,
        typer.Option(help="By default, --dtype; or float16 with --precision int8."),
    ] = None
    device: Annotated[str, typer.Option(help="cpu, or a GPU such as cuda:0.")] = "cpu"
    threads: Annotated[int | None, typer.Option(min=1, help="By default, all allowed cores.")] = None
    parallel: Annotated[Literal["tensor", "expert"], typer.Option(help="Under torchrun, what to split.")] = (
        "tensor"
    )
    rank_timeout: Annotated[float, typer.Option(help="Under torchrun, seconds to wait for a rank.")] = 120

    @functools.cached_property
    def launch(self) -> "Launch | None":
        """This process's rank, if torchrun has started several."""
        if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        from terrazzo.integrations.distributed.launch import Launch

        return Launch(self.parallel, self.rank_timeout, self.threads)

    @property
    def is_follower(self) -> bool:
        """Whether this is a rank but the first, in which `engine` follows that one and never returns."""
        return self.launch is not None and self.launch.ranks.rank > 0

    def checkpoint(self) -> "Checkpoint":
        from terrazzo.checkpoints.reader import Checkpoint

        return Checkpoint(self.name, revision=self.revision)

    def engine(self, checkpoint: "Checkpoint | None" = None, **limits: Any) -> "Engine":
        """Set the number of threads, and load the model. `limits` are further arguments of `tz.Engine`."""
        from terrazzo.engine.engine import Engine
        from terrazzo.host.threads import set_num_threads

        if self.threads is not None:
            set_num_threads(self.threads)
        arguments = self.scheme, self.precision, self.head_scheme, self.device
        load = Engine if self.launch is None else self.launch.engine
        return load(
            checkpoint or self.checkpoint(),
            *arguments,
            dtype=self.dtype,
            kv_cache_dtype=self.kv_cache_dtype,
            **limits,
        )


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of `ModelOptions` in place of a command's first parameter, which gathers them."""
    shared = inspect.signature(ModelOptions).parameters
    _, *own = inspect.signature(command).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*shared.values(), *own)]

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        model = ModelOptions(**{name: given.pop(name) for name in shared})
        with model.launch or nullcontext():
            command(model, **given)

    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathering
