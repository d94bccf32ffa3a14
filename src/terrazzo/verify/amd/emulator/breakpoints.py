"""Sets a `Breakpoint` for the native loop, and reads the `WaveState` of the wave that reaches it."""

from collections.abc import Mapping

import numpy as np

from terrazzo.verify.amd.emulator.dispatch import Shape
from terrazzo.verify.amd.emulator.faults import register_name
from terrazzo.verify.amd.emulator.native import state
from terrazzo.verify.amd.emulator.translation import Translation
from terrazzo.verify.amd.isa.instructions import EXEC, M0, VCC
from terrazzo.verify.emulation.launches import whole_number
from terrazzo.verify.emulation.native import rows
from terrazzo.verify.emulation.stops import Breakpoint, WaveState

_ANY = -1
NO_STOP = (_ANY, _ANY, _ANY, _ANY, 1)


def stop_record(program: Translation, shape: Shape, stop_at: Breakpoint | int) -> tuple[int, ...]:
    """The words from STOP_PC to STOP_VISITS."""
    point, kernel = stop_at if isinstance(stop_at, Breakpoint) else Breakpoint(stop_at), program.kernel
    address = whole_number(point.address, "stop_at's address")
    pc = next((at for at, each in enumerate(program.listing) if each.words and each.address == address), None)
    if pc is None:
        raise ValueError(
            f"stop_at is {address:#x}, where no instruction of {kernel.name} starts; "
            "terrazzo inspect --disassemble lists the addresses"
        )
    cluster = rank = wave = _ANY
    if point.workgroup is not None:
        given = point.workgroup if isinstance(point.workgroup, tuple | list) else [point.workgroup]
        place = [whole_number(each, "stop_at's workgroup") for each in given] + [0] * (3 - len(given))
        if len(place) > 3 or any(at >= size for at, size in zip(place, shape.grid, strict=True)):
            raise ValueError(f"stop_at's workgroup is {point.workgroup}, but the grid is {shape.grid}")
        outer, inner = np.divmod(place, shape.cluster)
        cluster = int(np.ravel_multi_index(tuple(outer), shape.clusters, order="F"))
        rank = int(np.ravel_multi_index(tuple(inner), shape.cluster, order="F"))
    if point.wave is not None and (wave := whole_number(point.wave, "stop_at's wave")) >= shape.waves(kernel):
        raise ValueError(f"stop_at's wave is {wave}, but a workgroup has {shape.waves(kernel)} waves")
    return pc, cluster, rank, wave, min(whole_number(point.visit, "stop_at's visit", 1), 1 << 62)


def wave_state(program: Translation, shape: Shape, arrays: Mapping[str, np.ndarray]) -> WaveState:
    """The state of the wave at which a machine with these arrays has stopped."""
    kernel, number = program.kernel, int(arrays["status"][rows.FAULT_WAVE])
    descriptor, at = kernel.descriptor, program.listing[arrays["records"][number, rows.PC]]
    file = arrays["files"][number].reshape(-1, state.ROW)[:, : descriptor.wave_size]
    scalars, vectors = file[: state.VECTOR_ROW, 0].copy(), file[state.VECTOR_ROW :].copy()
    rank, wave = divmod(number, shape.waves(kernel))
    numbers, streams = np.divmod(arrays["pending"][number] >> state.INSTRUCTION_BITS, 1 << state.STREAM_BITS)
    loading = np.unique(np.flatnonzero(numbers > arrays["clocks"][number, streams]) // 2)

    def lane_mask(row: int) -> int:
        return int.from_bytes(scalars[row : row + descriptor.wave_size // 32].tobytes(), "little")

    return WaveState(
        address=at.address,
        instruction=at.text,
        workgroup=shape.workgroup(int(scalars[state.CLUSTER_NUMBER]), rank),
        wave=wave,
        exec=lane_mask(EXEC),
        vcc=lane_mask(VCC),
        scc=bool(scalars[state.SCC]),
        m0=int(scalars[M0]),
        sgprs=scalars[:VCC],
        vgprs=vectors[: descriptor.vgprs],
        agprs=vectors[descriptor.vgprs :][: descriptor.agprs],
        lds=arrays["lds"][rank].copy(),
        in_flight=tuple(register_name(kernel, row) for row in loading.tolist()),
    )
