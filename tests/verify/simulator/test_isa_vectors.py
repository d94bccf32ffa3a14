"""Each matrix atom's body against seeded register contents, and those from AMD's own emulator."""

import numpy as np
from isa_vectors import each_case

import terrazzo as tz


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


@each_case
def test_body_gives_the_same_registers(name, source):
    chip, atom = name.split("_", 1)
    given = source(name)
    operands = [given.get(key, given["c"]) for key in ("a", "b", "c", "scale_a", "scale_b")]
    d = np.zeros_like(given["d"])
    with tz.simulate(chip):
        run_atom[len(d)](*operands, d, atom, d.shape[1])
    np.testing.assert_array_equal(d, given["d"])
