"""An estimate of one launch's time, and its text."""

from dataclasses import asdict, dataclass, field
from typing import Any

from terrazzo.diagnostics import printable

__all__ = ["Estimate", "Stall"]

SHOWN, _NEGLIGIBLE = 8, 0.005


@dataclass(frozen=True)
class Stall:
    """The `share` of its time that a wave spends waiting at one instruction, for one `cause`."""

    address: int
    instruction: str
    cause: str  # "matrix unit", "issue", "LDS", "memory" or "barrier".
    share: float


@dataclass(frozen=True)
class Estimate:
    """The estimated time of one launch, what bounds it, and where its waves stall. Nothing was measured."""

    microseconds: float
    bound: str  # "matrix unit", "issue", "LDS", "memory", "occupancy" or "launch".
    kernel_name: str
    chip: str
    device: str
    compute_units: int
    is_calibrated: bool  # Whether the model was checked against measurements of this device.
    gigahertz: float  # The clock that its power allows.
    launch_microseconds: float
    workgroups: int
    workgroups_per_unit: int
    occupancy_limit: str
    busy: dict[str, float]  # For each resource, the share of the time after the launch.
    stalls: tuple[Stall, ...] = field(repr=False)  # The worst first.

    @property
    def label(self) -> str:
        unchecked = (
            "" if self.is_calibrated else f"; there are no measurements of {self.device} to check it against"
        )
        return f"an estimate for {self.device} with {self.compute_units} compute units{unchecked}"

    def as_json(self, stalls: int | None = None) -> dict[str, Any]:
        return asdict(self) | {"label": self.label, "stalls": [*map(asdict, self.stalls[:stalls])]}

    def describe(self, stalls: int | None = SHOWN) -> str:
        name = printable(self.kernel_name)
        causes: dict[str, float] = {}
        for stall in self.stalls:
            causes[stall.cause] = causes.get(stall.cause, 0) + stall.share
        lines = [
            f"{name}: {self.microseconds:,.1f} us, bound by {self.bound} ({self.label})",
            f"  {self.workgroups:,} workgroups, up to {self.workgroups_per_unit} on a unit "
            f"({self.occupancy_limit}); launch {self.launch_microseconds:.1f} us; {self.gigahertz:.2f} GHz",
            "  busy: " + ", ".join(f"{what} {share:.0%}" for what, share in self.busy.items()),
            "  a wave waits for: " + ", ".join(f"{what} {share:.0%}" for what, share in causes.items()),
        ]
        lines += [
            f"  {each.share:6.1%}  {each.cause:<11}  {each.address:#x}  {each.instruction}"
            for each in self.stalls[:stalls]
            if stalls is None or each.share >= _NEGLIGIBLE
        ]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.describe()
