"""The GPUs that times are estimated for: their published facts, and the constants that were fitted."""

from dataclasses import dataclass, replace

from terrazzo.verify.emulation.launches import whole_number

MAX_COMPUTE_UNITS = 1024


@dataclass(frozen=True)
class Device:
    name: str
    chip: str
    compute_units: int  # Of four SIMDs each: from gfx11 on, workgroup processors.
    dies: int  # XCDs. Each has an L2 cache, and workgroups are dealt to them in turn.
    gigahertz: float  # At its peak.
    dram_bytes_per_ns: float
    l2_bytes: int  # Of one die.
    bytes_per_cycle: int  # Between a compute unit and its L1 cache.
    power_share: float = 1.0  # The part of a full chip's power at its peak clock that this one can draw.
    is_calibrated: bool = False  # Whether measurements of it were fitted to.

    @property
    def l1_scale(self) -> float:
        """How much wider its L1 cache is than those that were measured."""
        return self.bytes_per_cycle / _MI300X.bytes_per_cycle


_MI300X = Device("MI300X", "gfx942", 304, 8, 2.1, 5300, 4 << 20, 64, is_calibrated=True)
# The first of a chip is its default.
DEVICES = (
    _MI300X,
    replace(
        _MI300X, name="MI308X", compute_units=80, dies=4, gigahertz=1.42, power_share=80 / 304 * 1.42 / 2.1
    ),
    Device("MI355X", "gfx950", 256, 8, 2.4, 8000, 4 << 20, 64, is_calibrated=True),
    Device("Radeon RX 7900 XTX", "gfx1100", 48, 1, 2.5, 960, 6 << 20, 128),
    Device("Radeon 8060S", "gfx1151", 20, 1, 2.9, 256, 2 << 20, 128),
    Device("Radeon RX 9060 XT", "gfx1200", 16, 1, 3.13, 320, 4 << 20, 128),
    Device("Radeon RX 9070 XT", "gfx1201", 32, 1, 2.97, 640, 8 << 20, 128),
    Device("MI455X", "gfx1250", 256, 2, 2.4, 19600, 96 << 20, 128),
)


def device_of(chip: str, compute_units: int | None = None) -> Device:
    """The chip's usual GPU, or that with so many compute units. An unlisted count scales the usual one."""
    devices = [each for each in DEVICES if each.chip == chip]
    if compute_units is None:
        return devices[0]
    if (count := whole_number(compute_units, "compute_units", 1)) > MAX_COMPUTE_UNITS:
        raise ValueError(f"compute_units is {count}; the limit is {MAX_COMPUTE_UNITS}")
    usual = devices[0]
    share, dies = count / usual.compute_units, min(usual.dies, count)
    scaled = replace(usual, name=chip, compute_units=count, dies=dies, power_share=share, is_calibrated=False)
    return next((each for each in devices if each.compute_units == count), scaled)


@dataclass(frozen=True)
class Constants:
    """What AMD does not publish. Each holds for every kernel and every chip.

    `python -m terrazzo.bench.estimates.fit` prints these values.
    """

    launch_ns: float = 1380
    dispatch_cycles: float = 418  # From a workgroup's end to the start of the next in its place.
    fetch_cycles: float = 14.4  # For each 64 bytes of code, the first time that they run.
    branch_cycles: float = 18.1
    barrier_cycles: float = 19.8
    drain_cycles: float = 25.7  # From the matrix unit's last cycle until a packed f32 instruction may start.
    memory_issue_slots: float = 1.83  # That a vector memory instruction takes of its wave's.
    lds_latency: float = 35.2
    lds_queue_cycles: float = 55.6
    memory_queue_cycles: float = 186
    request_cycles: float = 2.52  # Of the address unit, for each cache line.
    misses_in_flight: float = 219  # Cache lines, for one compute unit.
    fabric_latency_ns: float = 314  # Beyond the L2 cache, to the Infinity Cache.
    fabric_ratio: float = 1.15  # Of its bandwidth to DRAM's peak.
    dram_latency_ns: float = 75.3  # Beyond that.
    dram_efficiency: float = 0.749
    write_latency: float = 450
    write_efficiency: float = 0.69
    atomic_cost: float = 3.33  # Of the fabric, in writes.
    # The clock falls once the matrix units' share of busy cycles, plus memory's weighted share, passes this.
    power_limit: float = 0.518
    memory_power: float = 0.339
    throttling: float = 0.431  # The exponent by which it falls.


FITTED = Constants()
