"""Sees PyTorch's own operators between our calls, which would otherwise run ahead of the queued work."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from terrazzo.host.regions import Region
from terrazzo.host.scopes import PLAIN, current_scope, observers, prepare_host_work, use_scope
from terrazzo.host.tensors import owners_of, region_of, torch_library
from terrazzo.interrupts import appended, safe_contextmanager
from terrazzo.runtime.streams.queues import Run, Work, announce, current_queue

# Beside views, these touch no elements.
_HARMLESS = re.compile(
    r"(new_)?empty(_like|_strided|_permuted)?|(squeeze|unsqueeze|t|transpose|detach|as_strided)_"
    r"|_unsafe_view|is_pinned|is_same_size|record_stream"
)


class _ModeState(threading.local):
    """A thread's dispatch mode. Tasks and generators leave their blocks in any order; the last ends it."""

    def __init__(self) -> None:
        self.blocks: list[object] = []
        self.mode: Any = None
        self.flags: dict[str, bool] = {}  # torch's record of the modes that were active before ours


_state = _ModeState()


@cache
def _role(operator: Any) -> str:
    namespace, _, name = operator._schema.name.partition("::")
    if sys.modules["torch"]._C._dispatch_has_kernel_for_dispatch_key(
        operator.name(), "CompositeImplicitAutograd"
    ):
        return "composite"  # under inference_mode; reshape and its like may be views or copies
    is_harmless = (
        operator.is_view or _HARMLESS.fullmatch(name) or namespace in ("terrazzo", "prim", "profiler")
    )
    return "harmless" if is_harmless else "touches"


def _announce(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    torch, library = sys.modules["torch"], torch_library()
    regions: list[Region] = []
    tensors, device = [], None
    for number, parameter in enumerate(operator._schema.arguments):
        value = args[number] if number < len(args) else kwargs.get(parameter.name)
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        for tensor in value if isinstance(value, list | tuple) else (value,):
            if isinstance(tensor, torch.Tensor):
                try:
                    signature, slots = library.read(tensor, parameter.name)
                except (TypeError, ValueError):  # then no stream can have been given it
                    continue
                regions.append(region_of(parameter.name, signature, slots, is_written))
                tensors.append(tensor)
                device = device or signature.device
    name = f"PyTorch's {operator._schema.name.partition('::')[2]}"
    # Only a GPU's stream queues PyTorch's operators.
    queue = current_queue()
    queue = queue if queue and device and queue.device == device else None
    announce(Run(queue, Work(name, "torch", regions.copy, owners_of(tensors), device=device)))


@cache
def _mode() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Guard(TorchDispatchMode):  # type: ignore[no-untyped-call]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # else the first operator imports torch.compile, which takes seconds

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            role, kwargs = _role(operator), kwargs or {}
            if role == "composite":
                with self:
                    return operator.decompose(*args, **kwargs)
            scope = current_scope.get()
            if role == "harmless" or scope.is_private:
                return operator(*args, **kwargs)
            prepare_host_work(f"PyTorch's {operator}")
            if observers:
                _announce(operator, args, kwargs)
            # A custom operator may mix our calls with PyTorch's, which no mode sees in there.
            with use_scope(scope if scope.queue and scope.queue.device else PLAIN):
                return operator(*args, **kwargs)

    return Guard


@safe_contextmanager
def watching_torch() -> Iterator[None]:
    """Order this thread's PyTorch operators after queued work, and show them to observers, in the block."""
    if not hasattr(sys.modules.get("torch"), "Tensor"):
        yield
        return
    from torch.utils import _python_dispatch as modes

    try:
        with appended(_state.blocks, object()):
            if _state.mode is None:
                _state.flags = {name: vars(modes)[name] for name in _mode_flags()}
                _state.mode = _mode()()
                _state.mode.__enter__()
            yield
    finally:
        try:
            _end_watch()
        except KeyboardInterrupt:
            _end_watch()
            raise


def _end_watch() -> None:
    """Take our mode off torch's stack once no block is left. Repeating this after an interrupt is safe."""
    from torch.utils import _python_dispatch as modes

    if _state.blocks or _state.mode is None:
        return
    while _state.mode in modes._get_current_dispatch_mode_stack():
        modes._pop_mode()
    vars(modes).update(_state.flags)
    with _state.mode:  # leaving a mode copies the flags to torch's native code
        pass
    _state.mode = None


@cache
def _mode_flags() -> list[str]:
    """Return the globals that torch sets one by one on entering a mode, and that `torch.compile` reads."""
    return [name for name in vars(sys.modules["torch.utils._python_dispatch"]) if name.startswith("_is_in_")]
