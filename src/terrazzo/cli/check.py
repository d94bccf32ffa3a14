"""`terrazzo check`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from terrazzo.cli.errors import BAD_INPUT, EXIT_STATUSES

SHOWN = 10


def check(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Code objects or offload bundles.")],
    kernel: Annotated[str | None, typer.Option(help="Check only the kernel of this name.")] = None,
    dynamic_lds: Annotated[int | None, typer.Option(min=0, help="Bytes of LDS that the launch adds.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Leave out a rule; repeatable.")
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Show more than {SHOWN} findings of a rule.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every finding.")] = False,
) -> None:
    """Find missing waits and hazards in AMD GPU binaries, without running them.

    Exit status: 0 clean, 1 findings, 2 bad input, 3 could not decide.
    """
    from terrazzo.verify.amd.checker import check_code_object, rules_named

    ignored = rules_named(ignore or ())
    result: dict[str, list[Any]] = {"findings": [], "undecided": [], "kernels": [], "errors": []}
    for file in files:
        try:
            report = check_code_object(file, kernel, dynamic_lds, ignored)
        except (ValueError, OSError) as error:  # One bad file does not hide the others' findings.
            typer.echo(f"Error: {error}", err=True)
            result["errors"].append({"file": str(file), "error": str(error)})
            continue
        for part, entries in report.as_json().items():
            result[part] += ({"file": str(file), **entry} for entry in entries)
        for checked in () if as_json else report.kernels:
            typer.echo(f"{file}: {checked.describe(None if show_all else SHOWN)}")
    verdict = "findings" if result["findings"] else "could not decide" if result["undecided"] else "clean"
    if as_json:
        typer.echo(json.dumps({"verdict": "bad input" if result["errors"] else verdict, **result}, indent=2))
    raise typer.Exit(BAD_INPUT if result["errors"] else EXIT_STATUSES[verdict])
