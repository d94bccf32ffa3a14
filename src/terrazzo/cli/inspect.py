"""`terrazzo inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from terrazzo.diagnostics import printable


def inspect(
    file: Annotated[Path, typer.Argument(help="A code object, an offload bundle or a HIP library.")],
    kernel: Annotated[str | None, typer.Option(help="Show only the kernel or function of this name.")] = None,
    chip: Annotated[str | None, typer.Option(help="Show only the code objects for this chip.")] = None,
    disassemble: Annotated[
        bool, typer.Option("--disassemble", "-d", help="Show the instructions, with their addresses.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List an AMD GPU binary's kernels, with their arguments and resources, and disassemble them."""
    from terrazzo.verify.amd.inspection import describe, inspect_file

    found = inspect_file(file, kernel, chip, disassemble)
    if as_json:
        typer.echo(json.dumps(found, indent=2, default=str))
    else:
        typer.echo(printable("\n".join(describe(found)) or "The file has no kernels or functions."))
