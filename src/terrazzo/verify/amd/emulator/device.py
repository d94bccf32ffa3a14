"""`tz.emulate`: the emulator as a device of the runtime."""

import struct

from terrazzo.runtime.devices import HostDevice, Launch, target_named
from terrazzo.verify.amd.emulator import machine
from terrazzo.verify.amd.emulator.dispatch import Buffer, Shape
from terrazzo.verify.amd.emulator.options import Options
from terrazzo.verify.amd.emulator.translation import load_binary


class Emulator(HostDevice):
    """The device of `tz.emulate`. `launches` and `instructions` count what it has run."""

    def __init__(self, target: str, options: Options) -> None:
        super().__init__(target_named(target))
        self._options = options
        self.launches = self.instructions = 0

    def run(self, launch: Launch) -> None:
        kernel, binary = launch.kernel, launch.kernel.binary
        program = load_binary(binary.code, binary.symbol)
        shape = Shape.of(
            program.kernel, launch.grid, kernel.threads, kernel.cluster, binary.dynamic_shared_bytes
        )
        kernarg = struct.pack(f"<{len(launch.slots)}Q", *launch.slots)
        buffers = [Buffer(each.name, each.address, each.size, each.is_written) for each in launch.memory]
        self.instructions += machine.run(program, shape, kernarg, buffers, self._options)
        self.launches += 1
