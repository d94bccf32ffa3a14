"""The suite of `--emulator`: how fast the emulator runs the block-scaled FP8 GEMM, tracking races."""

import itertools
import json
import statistics
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import terrazzo as tz
from terrazzo.bench import harness, operands
from terrazzo.bench.harness import Options, Progress, split_list
from terrazzo.bench.operands import product_error, rows_of
from terrazzo.bench.report import Goal, Report, Table
from terrazzo.targets.registry import CHIPS
from terrazzo.verify.amd.emulator import translation as amd
from terrazzo.verify.binaries import can_emulate
from terrazzo.verify.nvidia import translation as nvidia

# M, N and K; the goal in seconds; and how many runs the median is of.
SHAPES = (((256, 256, 384), 0.14, 9), ((1024, 1024, 7168), 30.0, 1))
TOLERANCE = 1e-4
_COLUMNS = {
    "chip": "{}",
    "shape": "{0[0]}x{0[1]}x{0[2]}",
    "instructions": "{:,}",
    "first": "{:.3f}",
    "warm": "{:.3f}",
    "warm_cpu": "{:.3f}",
    "error": "{:.0e}",
}


def measure(chip: str, shape: tuple[int, int, int], runs: int) -> dict[str, Any]:
    """Time one GEMM on one chip. `first` includes decoding and translating the binary, but no compiling."""
    m, n, k = shape
    x = tz.quantize(operands.activations(m, k), "fp8-group128")
    weight = tz.quantize(operands.weights(n, k), "fp8-block128")

    def multiply() -> tuple[float, int, Any]:
        start = time.perf_counter()
        with tz.emulate(chip) as emulator:
            product = tz.ops.linear(x, weight, out_dtype=tz.float32)
        return time.perf_counter() - start, emulator.instructions, product

    multiply()
    amd.forget_translations()
    nvidia.forget_translations()
    first, instructions, product = multiply()
    cpu_start = time.process_time()
    warm = statistics.median(multiply()[0] for _ in range(runs))
    warm_cpu = (time.process_time() - cpu_start) / runs  # For a machine that is busy with other work.
    error = product_error(product, rows_of(x), rows_of(weight), (m, n))
    return {
        "chip": chip,
        "shape": shape,
        "instructions": instructions,
        "first": first,
        "warm": warm,
        "warm_cpu": warm_cpu,
        "error": error,
    }


def _chips(names: Sequence[str]) -> Sequence[str]:
    emulated = [name for name, chip in CHIPS.items() if can_emulate(chip)]
    if unknown := set(names) - {"all", *emulated}:
        raise ValueError(f"{', '.join(sorted(unknown))} is not one of {', '.join(emulated)}")
    return emulated if "all" in names else names


def run(options: Options, progress: Progress) -> Report:
    chips, rows, goals = _chips(split_list(options.emulator or "all")), [], []
    for (shape, limit, runs), chip in itertools.product(SHAPES, chips):
        case = f"{'x'.join(map(str, shape))}, {chip}"
        progress(f"emulator: {case}")
        rows.append(row := measure(chip, shape, runs) | {"goal": limit})
        warm = row["warm"]
        goals.append(Goal("A warm launch", case, f"{limit:g} s", warm, f"{warm:.3f} s", warm <= limit))
    cells = [[template.format(row[name]) for name, template in _COLUMNS.items()] for row in rows]
    table = Table("Emulated FP8 GEMM, in seconds on one thread", list(_COLUMNS), cells, labels=2)
    return Report(goals, {"rows": rows}, [table], all(row["error"] <= TOLERANCE for row in rows))


def main(
    chips: Annotated[list[str] | None, typer.Argument(help="All of them, by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
) -> None:
    """Time the emulator on two GEMMs, in seconds on one thread."""
    try:
        options = Options(emulator=",".join(_chips(chips or ["all"])))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if as_json:
        print(json.dumps(harness.run_suite(options).data["rows"], indent=2))
    else:
        harness.main(options)


if __name__ == "__main__":
    typer.run(main)
