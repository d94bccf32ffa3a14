"""The `terrazzo` command. Commands import what is heavy only when they run, so that `--help` is quick."""

import atexit
import gc
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from terrazzo.cli import bench, build, chat, check, compile, diff, generate, info, inspect, quantize, serve
from terrazzo.cli.errors import reporting_bad_input

__all__ = ["main"]

_YOUNG_OBJECTS = 50_000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for _command in (
    info.info,
    bench.bench,
    compile.compile,
    inspect.inspect,
    check.check,
    diff.diff,
    build.build,
    build.verify,
    build.rollback,
    quantize.quantize,
    generate.generate,
    chat.chat,
    serve.serve,
):
    app.command()(reporting_bad_input(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from terrazzo.version import terrazzo_version

        typer.echo(f"terrazzo {terrazzo_version()}")
        raise typer.Exit


@app.callback()
def _terrazzo(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """A Python kernel language, and low-precision LLM operators written in it."""


def _skip_last_collection() -> None:
    """Leave the heap to the system, which is far quicker. PyTorch's extensions would report that as leaks."""
    if not {"torch", "triton", "tensorflow"} & sys.modules.keys():
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, by default on `sys.argv`, and exit with its status."""
    if arguments is None:  # the process is the command's own
        # Start-up makes many objects and little garbage.
        gc.set_threshold(_YOUNG_OBJECTS)
        atexit.register(_skip_last_collection)
    app(arguments, prog_name="terrazzo")
