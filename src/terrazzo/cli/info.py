"""`terrazzo info`."""

import json
from typing import Annotated

import typer


def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show the versions, CPU path, threads, GPUs, toolchains, cache, schemes, extras and peers."""
    from rich.console import Console

    from terrazzo.bench.environment import describe_environment, environment_table

    environment = describe_environment()
    if as_json:
        typer.echo(json.dumps(environment, indent=2, default=str))
    else:
        Console().print(environment_table(environment))
