"""What `terrazzo build` and `terrazzo verify --rebuild` share: progress, and how a failed test ends them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from terrazzo.cli.errors import EXIT_STATUSES

Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", min=1, max=256, help="Processes.", show_default="the cores")
]


@contextmanager
def building(jobs: int | None, consequence: str) -> Iterator[tuple[int, Callable[[Any, bool, int], None]]]:
    """Yield the number of workers, and a callback that shows each finished job as a bar or a line."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    from terrazzo.bundle.builder.variants import VerificationError
    from terrazzo.host.cores import allowed_cores

    console, done, reused = Console(stderr=True), 0, 0
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    # It has no thread of its own, since workers are forked.
    bar = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task("Building", total=None)

    def tell(job: Any, was_cached: bool, total: int) -> None:
        nonlocal done, reused
        done, reused = done + 1, reused + was_cached
        bar.update(task, total=total, completed=done, refresh=True)
        if bar.disable and not was_cached:
            print(f"[{done}/{total}] {job}", file=sys.stderr, flush=True)

    try:
        with bar:
            yield jobs or allowed_cores(), tell
    except VerificationError as error:
        typer.echo(f"Stopped: {error}\n{consequence}.", err=True)
        raise typer.Exit(EXIT_STATUSES["findings"]) from None
    if reused:
        typer.echo(f"{reused} of {done} jobs were up to date.", err=True)
