"""The error that an emulated kernel raises."""

__all__ = ["EmulationError"]


class EmulationError(RuntimeError):
    """A fault of the kernel, or an instruction that cannot be emulated.

    `kind` names the fault, and `address` and `instruction` say where the wave was. For a race or a missing
    wait, `earlier_address` and `earlier_instruction` are those of the other access.
    """

    def __init__(
        self,
        message: str,
        kind: str = "",
        address: int = 0,
        instruction: str = "",
        earlier_address: int | None = None,
        earlier_instruction: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind, self.address, self.instruction = kind, address, instruction
        self.earlier_address, self.earlier_instruction = earlier_address, earlier_instruction
