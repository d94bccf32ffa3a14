"""The dispatch table between the language's types and the operations that their methods trace.

Values, tensors and atoms sit below the operations, which are written with them. So a method such as
`Value.__matmul__` looks its operation up here, and importing `terrazzo.lang` fills the table.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Operation = TypeVar("_Operation", bound=Callable[..., Any])

SEMANTICS: dict[str, Callable[..., Any]] = {}


def implements(method: str) -> Callable[[_Operation], _Operation]:
    """Registers the decorated operation as what `method`, or the operator of that symbol, traces."""

    def register(operation: _Operation) -> _Operation:
        SEMANTICS[method] = operation
        return operation

    return register
