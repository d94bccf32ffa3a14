"""Hints for the order of a GPU's instructions. They change no result, and other chips ignore them."""

from terrazzo.lang.core.builder import only_in
from terrazzo.lang.core.errors import CompileError
from terrazzo.lang.core.values import describe, perform

INSTRUCTION_KINDS = (
    "vector",
    "scalar",
    "matrix",
    "global_read",
    "global_write",
    "shared_read",
    "shared_write",
)


def _check_kinds(kinds: tuple[str, ...]) -> tuple[str, ...]:
    only_in("kernel", "a scheduling hint")
    for kind in kinds:
        if not isinstance(kind, str) or kind not in INSTRUCTION_KINDS:
            raise CompileError(
                f"the kind is {describe(kind)}; it should be one of {', '.join(INSTRUCTION_KINDS)}"
            )
    return kinds


def _check_number(name: str, number: int, low: int, high: int) -> int:
    if type(number) is not int or not low <= number <= high:
        raise CompileError(f"{name} is {describe(number)}; it should be a constant from {low} to {high}")
    return number


def schedule_fence(*passing: str) -> None:
    """No instruction moves across this line, except those of the kinds named."""
    perform("hint", hint="fence", kinds=_check_kinds(passing))


def schedule_group(kind: str, count: int) -> None:
    """Asks for `count` instructions of one kind next. A run of these lays out the code before it."""
    perform("hint", hint="group", kinds=_check_kinds((kind,)), count=_check_number("count", count, 1, 1024))


def set_priority(level: int) -> None:
    """From here on, this wave issues ahead of those with a lower level, from 0 to 3."""
    perform("hint", hint="priority", kinds=_check_kinds(()), count=_check_number("level", level, 0, 3))
