"""How an emulated launch ends: in an error, or in a count."""

from typing import NamedTuple

from terrazzo.verify.emulation.stops import WaveState

__all__ = ["EmulationError", "Run"]

MAX_INSTRUCTIONS = 50_000_000


class EmulationError(RuntimeError):
    """A fault of the kernel, or an instruction that cannot be emulated.

    `kind` names the fault, and `address` and `instruction` say where the wave was. For a race or a missing
    wait, `earlier_address` and `earlier_instruction` are those of the other access. In PTX, an address is a
    line number. `faults` lists what `on_fault="collect"` had gone past before.
    """

    faults: tuple["EmulationError", ...] = ()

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


class _Counts(NamedTuple):
    chip: str
    kernel_name: str
    instructions: int  # Executed, by all waves together.


class Run(_Counts):
    """The result of `run_code_object` or `run_ptx`: the tuple (`chip`, `kernel_name`, `instructions`).

    `faults` lists what `on_fault="collect"` went past, by address. `stopped` is the `WaveState` of the
    wave that reached `stop_at`, or None.
    """

    faults: tuple[EmulationError, ...] = ()
    stopped: WaveState | None = None
