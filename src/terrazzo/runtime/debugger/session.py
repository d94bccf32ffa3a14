"""One call of a debug build. The native code runs on a thread of its own, and waits at each probe.

The calling thread meanwhile runs a Python frame for each function that the program is in, so its debugger,
its tracebacks and its Ctrl-C work as they do for Python.
"""

from __future__ import annotations

import ctypes
import json
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_void_p
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from terrazzo.formats.dtypes import float64, int64, uint8
from terrazzo.host import abi
from terrazzo.host.regions import Region
from terrazzo.host.runtime import Functions, address_of
from terrazzo.host.tensors import numpy_dtype
from terrazzo.lang.core.merging import map_leaves
from terrazzo.lang.core.values import Value
from terrazzo.lang.frontend.probes import MARKER, RESULT, Probe, is_plain
from terrazzo.lang.ops.indices import Lanes, Span
from terrazzo.lang.ops.views import Tensor
from terrazzo.layout import Swizzle
from terrazzo.layout.strided import leaves_of
from terrazzo.runtime.debugger.frames import Frame
from terrazzo.runtime.devices import aligned_workspace
from terrazzo.runtime.jit.printing import stored_array

_Task = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_int64)
_SERVICES = {
    "parallel_for": CFUNCTYPE(None, c_void_p, _Task, c_void_p, c_int64),
    "workers": CFUNCTYPE(c_int64, c_void_p),
    "allocate": CFUNCTYPE(c_void_p, c_void_p, c_int64, c_char_p),
    "print": CFUNCTYPE(None, c_void_p, c_char_p, POINTER(c_void_p)),
}
_api = Functions(print=(None, c_void_p, c_char_p, POINTER(c_void_p)))


class Session:
    """Serves the program's context, and sends the calling thread the actions that keep its frames in step."""

    def __init__(self, probes: Sequence[Probe], tensors: list[Region], owner: object) -> None:
        self._probes, self._memory = probes, _Memory(tensors, [owner])
        self._frames: list[Frame] = []
        self._actions: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # None ends a line's
        self._resumed: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []
        self._has_quit = False

    def run(self, entry: int, slots: bytes) -> None:
        """Run the program whose entry is at this address, and raise its failure from its innermost frame."""
        native = threading.Thread(target=self._run_native, args=(entry, slots), daemon=True)
        native.start()
        try:
            list(self._line_actions())
        finally:
            self._has_quit = True
            self._resumed.put(None)
            native.join()
        if self._errors:
            raise self._errors.pop()

    def _line_actions(self) -> Iterator[object]:
        return map(operator.call, iter(self._actions.get, None))

    # All that follows runs on the native thread.

    def _run_native(self, entry: int, slots: bytes) -> None:
        callbacks = {name: kind(partial(self._serve, name)) for name, kind in _SERVICES.items()}
        addresses = {name: c_void_p.from_buffer(each).value for name, each in callbacks.items()}
        context = abi.Context(release=address_of("release_nothing"), **addresses)
        status = abi.Entry(entry)(ctypes.addressof(context), slots)
        if status and not self._errors:
            self._errors.append(abi.error_of(status, context.message))
        if self._frames:
            self._frames[-1].errors = self._errors
        self._actions.put(None)

    def _serve(self, service: str, context: int, *arguments: Any) -> Any:
        result = None
        try:
            result = getattr(self, f"_{service}")(context, *arguments)
        except Exception as error:  # none can pass through native code
            self._errors.append(error)
        if self._errors or self._has_quit:
            abi.Context.from_address(context).status = abi.PYTHON_FAILED
        return result

    def _parallel_for(self, context: int, task: Any, data: int, count: int) -> None:
        if count:
            task(context, data, 0, count)

    def _workers(self, context: int) -> int:
        return 1

    def _allocate(self, context: int, size: int, name: bytes) -> int:
        address, owner = aligned_workspace(size)
        self._memory.regions.append(Region(name.decode(), address, uint8, (size,), (1,), True))
        self._memory.owners.append(owner)
        return address

    def _print(self, context: int, template: bytes, addresses: Any) -> None:
        first = json.loads(template)[0]
        if not (isinstance(first, str) and first.startswith(MARKER)):
            _api.print(context, template, addresses)
        elif not self._has_quit:
            self._stop_at(self._probes[int(first.removeprefix(MARKER))], addresses)

    def _stop_at(self, probe: Probe, addresses: Any) -> None:
        if probe.is_first:
            self._frames.append(Frame(probe.function, probe.source))
        frame = self._frames[-1]
        values = {id(each): _value_at(addresses[number], each) for number, each in enumerate(probe.values)}
        for name in frame.locals.keys() & (frame.assigned - probe.names):
            del frame.locals[name]
        frame.assigned = probe.names
        frame.locals.update(self._memory.shown(probe.changed, values))
        if probe.event == "return":
            frame.has_returned, frame.result = True, frame.locals.pop(RESULT)
            self._frames.pop()
        if probe.event == "breakpoint":
            self._actions.put(breakpoint)
        else:
            frame.line, frame.actions = probe.line or frame.line, self._line_actions()
            if probe.is_first:
                self._actions.put(frame.starter())
            if probe.event == "return" or not probe.is_first:
                self._actions.put(None)
        self._actions.put(partial(self._resumed.put, None))
        self._resumed.get()


def _value_at(address: int, value: Value) -> Any:
    """Read a probe's operand. A pointer is an integer, and Python's own types of number stay Python's."""
    array = stored_array(address, int64 if value.type.is_pointer else value.dtype, value.shape)
    if value.shape:
        return array
    return array.item() if array.dtype.name in (int64.name, float64.name, "bool") else array[()]


@lru_cache(maxsize=32)
def _swizzled_offsets(swizzle: Swizzle, origin: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return np.vectorize(swizzle, [int])(origin + np.tensordot(strides, np.indices(shape), 1))


class _Memory:
    """Shows variables as Python objects. Views of tensors keep them alive, since a user may keep those."""

    def __init__(self, regions: list[Region], owners: list[object]) -> None:
        self.regions, self.owners = regions, owners

    def shown(self, tree: Any, values: dict[int, Any]) -> Any:
        def show(leaf: Any) -> Any:
            if isinstance(leaf, Span | Lanes):
                return slice(start := show(leaf.start), start + len(leaf))
            if isinstance(leaf, Tensor):
                return self._array(leaf, *self.shown((leaf.pointer, leaf.modes, leaf.origin), values))
            return values[id(leaf)] if isinstance(leaf, Value) else leaf

        return map_leaves(show, tree, whole=(Span, Lanes, Tensor))

    def _array(self, view: Tensor, address: int, modes: Any, origin: int) -> Any:
        leaves = [leaf for mode in modes for leaf in leaves_of(mode)[::-1]]
        shape, strides = tuple(size for size, _ in leaves), tuple(stride for _, stride in leaves)
        if swizzle := view.access.swizzle:
            offsets = _swizzled_offsets(swizzle, origin, shape, strides)
            shape, strides = (int(offsets.max(initial=-1)) + 1,), (1,)
        region = Region("view", address, view.dtype, shape, strides, False)
        if not (self._holds(region) if view.pointer.type.space == "global" else view.access.checked):
            return f"<{view.dtype} tensor {modes}, which may reach outside its memory>"
        array = region.as_unsigned(self.owners).view(numpy_dtype(view.dtype))
        if is_plain(view):
            return array
        return (array[offsets] if swizzle else array.copy()).reshape([mode.size for mode in modes])

    def _holds(self, view: Region) -> bool:
        end = view.address + view.size
        return not view.size or any(
            each.address <= view.address and end <= each.address + each.size for each in self.regions
        )
