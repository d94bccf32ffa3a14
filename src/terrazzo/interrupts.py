"""Context managers that restore their state even if Ctrl-C interrupts their entry or exit.

Python can raise `KeyboardInterrupt` after `__enter__` has done its work, or before the first line of
`__exit__`, and no `try` in either method covers that. But a `with` statement looks up `__exit__` before it
enters, and drops the result however it ends. Cleaning up when that result is dropped closes both gaps.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import _GeneratorContextManager
from contextvars import ContextVar
from functools import partial, wraps
from inspect import GEN_SUSPENDED, getgeneratorstate
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class GuardedExit:
    """An `__exit__` method with a backstop, which runs if the `with` statement ends before the method has.

    `prepare(manager)` is called before `__enter__`, and returns the backstop. The backstop has to be harmless
    where nothing was entered since.
    """

    def __init__(self, method: Callable[..., Any], prepare: Callable[[Any], Callable[[], object]]) -> None:
        self._method, self._prepare = method, prepare

    def __get__(self, manager: Any, owner: type | None = None) -> Callable[..., Any]:
        if manager is None:
            return self._method
        backstop, armed = self._prepare(manager), list[object]()
        # A traceback keeps the arguments of the frames in it alive, but not the partial that passed them.
        bound = partial(self._exit, manager, armed)
        armed.append(weakref.ref(bound, lambda _: backstop()))
        return bound

    def _exit(self, manager: Any, armed: list[object], *exception: Any) -> Any:
        result = self._method(manager, *exception)
        armed.clear()
        return result


class Block(_GeneratorContextManager[_T]):
    """What a function marked with `safe_contextmanager` returns."""

    def abandon(self) -> None:
        """Runs the generator's cleanup now, if it is waiting at its `yield`."""
        if self._is_open():
            self.gen.close()

    def _is_open(self) -> bool:
        return getgeneratorstate(self.gen) == GEN_SUSPENDED

    def _backstop(self) -> Callable[[], object]:
        return (lambda: None) if self._is_open() else self.abandon

    __exit__: Any = GuardedExit(_GeneratorContextManager.__exit__, _backstop)


def safe_contextmanager(function: Callable[_P, Iterator[_T]]) -> Callable[_P, Block[_T]]:
    """As `contextlib.contextmanager`, but the generator is closed even if Ctrl-C skips `__exit__`.

    The generator should change state inside its `try`, and restore it in `finally` with one native call.
    """

    @wraps(function)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> Block[_T]:
        return Block(function, args, kwargs)  # type: ignore[arg-type]

    return make


@safe_contextmanager
def assigned(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    """Gives a context variable, which needs a default, this value inside the block."""
    previous = variable.get()
    try:
        variable.set(value)
        yield
    finally:
        variable.set(previous)


@safe_contextmanager
def appended(items: list[Any], item: object) -> Iterator[None]:
    """Keeps an item in a list inside the block."""
    try:
        items.append(item)
        yield
    finally:
        items.remove(item)
