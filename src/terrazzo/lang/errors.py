"""The error for a kernel that cannot be compiled."""

from terrazzo.ir.nodes import Location


class CompileError(TypeError):
    """A kernel cannot be compiled. The message gives the cause, the remedy and the source line."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.location = location

    def __str__(self) -> str:
        lines, where, how = [self.reason], self.location, "at"
        while where is not None:
            lines += [f"  {how} {where}", f"    {where.text}"]
            where, how = where.caller, "called from"
        return "\n".join(lines)
