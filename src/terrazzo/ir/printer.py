"""The IR as text. The same function always prints the same."""

from collections.abc import Iterator

from terrazzo.ir.nodes import Block, Function, Op, Var


def print_function(function: Function) -> str:
    """The IR of the kernels that `function` launches, then its own, as text."""
    functions = function.with_kernels()
    names = {each: f"@{each.name}.{number}" for number, each in enumerate(functions)}
    return "\n".join(line for each in functions for line in _Printer(names).function(each))


def print_inline(name: str, block: Block) -> str:
    """A block that an attribute holds, on one line."""
    lines = print_function(Function(name, "kernel", block)).splitlines()
    return f"{{{'; '.join(line.strip() for line in lines)}}}"


class _Printer:
    def __init__(self, functions: dict[Function, str]) -> None:
        self.functions = functions
        self.names: dict[Var, str] = {}
        self.labels: dict[Op, str] = {}

    def name(self, var: Var) -> str:
        return self.names.setdefault(var, f"%{len(self.names)}")

    def define(self, variables: list[Var]) -> str:
        return ", ".join(f"{self.name(var)}: {var.type}" for var in variables)

    def function(self, function: Function) -> Iterator[str]:
        size = f" threads={function.threads} cluster={function.cluster}" if function.threads > 1 else ""
        size += " fast_math" if function.fast_math else ""
        yield f"{function.kind} {self.functions[function]}({self.define(function.body.params)}){size}:"
        yield from self.block(function.body, "  ")
        yield ""

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            where = f"  # {op.location.brief}" if op.location else ""
            yield f"{indent}{self.head(op)}{where}"
            for number, inner in enumerate(op.blocks):
                if number:
                    yield f"{indent}else:"
                yield from self.block(inner, indent + "  ")

    def head(self, op: Op) -> str:
        words = [f"{self.define(op.results)} =" if op.results else "", op.name]
        if op.blocks or op.target:
            words.append(self.labels.setdefault(op.target or op, f"^{len(self.labels)}"))
        words.append(", ".join(map(self.name, op.operands)))
        for key, value in op.attrs.items():
            words.append(f"{key}={self.functions[value] if key == 'kernel' else repr(value)}")
        if op.name == "loop":
            words.append(f"as ({self.define(op.receivers)})")
        return " ".join(filter(None, words)) + (":" if op.blocks else "")
