"""How fast the emulator runs our block-scaled FP8 GEMM: `python -m terrazzo.bench.emulator`."""

import json
import statistics
import time
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

import terrazzo as tz
from terrazzo.bench import accuracy, operands
from terrazzo.verify.amd.emulator.translation import forget_translations
from terrazzo.verify.amd.isa.chips import CHIPS

# M, N and K; the goal in seconds; and how many runs the median is of.
SHAPES = (((256, 256, 384), 0.14, 9), ((1024, 1024, 7168), 30.0, 1))
_COLUMNS = {
    "chip": "{}",
    "shape": "{0[0]}x{0[1]}x{0[2]}",
    "instructions": "{:,}",
    "first": "{:.3f}",
    "warm": "{:.3f}",
    "warm_cpu": "{:.3f}",
    "goal": "{:g}",
    "error": "{:.0e}",
}


def measure(chip: str, shape: tuple[int, int, int], runs: int) -> dict[str, Any]:
    """Races are tracked. `first` also reads, decodes and translates the binary; nothing compiles."""
    m, n, k = shape
    x = tz.quantize(operands.activations(m, k), "fp8-group128")
    weight = tz.quantize(operands.weights(n, k), "fp8-block128")

    def multiply() -> tuple[float, int, Any]:
        start = time.perf_counter()
        with tz.emulate(chip) as emulator:
            product = tz.ops.linear(x, weight, out_dtype=tz.float32)
        return time.perf_counter() - start, emulator.instructions, product

    multiply()
    forget_translations()
    first, instructions, product = multiply()
    cpu_start = time.process_time()
    warm = statistics.median(multiply()[0] for _ in range(runs))
    warm_cpu = (time.process_time() - cpu_start) / runs  # For a machine that is busy with other work.
    x_rows, weight_rows = (
        accuracy.dequantized_rows(np.asarray(each.data), np.asarray(each.scale), (rows, operands.BLOCK))
        for each, rows in ((x, 1), (weight, operands.BLOCK))
    )
    error = accuracy.product_error(product, x_rows, weight_rows, (m, n))
    return {
        "chip": chip,
        "shape": shape,
        "instructions": instructions,
        "first": first,
        "warm": warm,
        "warm_cpu": warm_cpu,
        "error": error,
    }


def main(
    chips: Annotated[list[str] | None, typer.Argument(help="All of them, by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False,
) -> None:
    """Times the emulator on two GEMMs, in seconds on one thread."""
    if unknown := set(chips or ()) - set(CHIPS):
        raise typer.BadParameter(f"{', '.join(sorted(unknown))} is not one of {', '.join(CHIPS)}")
    rows = [
        measure(chip, shape, runs) | {"goal": goal} for shape, goal, runs in SHAPES for chip in chips or CHIPS
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(template.format(row[name]) for name, template in _COLUMNS.items()))
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
