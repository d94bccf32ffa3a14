"""Each matrix atom's body against register contents from AMD's own emulator."""

from pathlib import Path

import numpy as np
import pytest

import terrazzo as tz

VECTORS = Path(__file__).parents[4] / "shared" / "vectors" / "isa"
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"{VECTORS} is absent"), id="absent")


@tz.kernel
def run_atom(a, b, c, scale_a, scale_b, d, name: tz.Const[str], wave_size: tz.Const[int]):
    tz.set_workgroup(wave_size)
    atom, case, lane = tz.target().atom(name), tz.program_id(0), tz.thread_id()
    operands = [
        registers[case, lane, tz.lanes(0, count * dtype.itemsize // 4)].bitcast(dtype)
        for registers, (dtype, count) in zip((a, b, c, scale_a, scale_b), atom.operands)  # noqa: B905
    ]
    result = atom(*operands).bitcast(tz.uint32)
    d[case, lane, tz.lanes(0, len(result))] = result


@pytest.mark.parametrize("path", sorted(VECTORS.glob("*.npz")) or [ABSENT], ids=lambda path: path.stem)
def test_body_gives_the_same_registers(path):
    chip, name = path.stem.split("_", 1)
    given = np.load(path)
    operands = [given.get(key, given["c"]) for key in ("a", "b", "c", "scale_a", "scale_b")]
    d = np.zeros_like(given["d"])
    with tz.simulate(chip):
        run_atom[len(d)](*operands, d, name, d.shape[1])
    np.testing.assert_array_equal(d, given["d"])
