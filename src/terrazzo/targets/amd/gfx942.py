"""gfx942 (CDNA 3, MI300)."""

from terrazzo.formats.dtypes import float8_e4m3fnuz
from terrazzo.lang.hardware.banks import Banks
from terrazzo.targets.amd import cdna
from terrazzo.targets.amd.atoms import APPROXIMATIONS
from terrazzo.targets.amd.cdna import cdna_backend, cdna_unit, lane_ranges
from terrazzo.targets.gpu.target import GpuTarget

GFX942 = GpuTarget(
    name="gfx942",
    backend=cdna_backend("gfx942", generation=3),
    features=frozenset({"cdna", "gfx942"}),
    wave_size=64,
    registers=512,
    shared_bytes=64 << 10,
    banks=Banks(
        32,
        32,
        (
            lane_ranges((0, 3), (20, 23)),
            lane_ranges((4, 7), (16, 19)),
            lane_ranges((8, 11), (28, 31)),
            lane_ranges((12, 15), (24, 27)),
        ),
    ),
    unit=cdna_unit(shared_bytes=64 << 10),
    units=304,
    # A packed multiply-add waits for the matrix unit to drain, so products are scaled four at a time.
    atoms=(*cdna.fp8_mfmas("gfx942", float8_e4m3fnuz, together=4), *cdna.COMMON_MFMAS, cdna.PARK),
    fast_float64=True,
    approximations=APPROXIMATIONS,
    copy_atoms=(cdna.BUFFER_LOAD,),  # its direct loads move only 4 bytes a lane
    max_drops_nan=True,
    has_buffers=True,
    spreads_copies=True,
)
