"""The commands of bundles: `terrazzo build`, `terrazzo verify` and `terrazzo rollback`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from terrazzo.cli.errors import EXIT_STATUSES
from terrazzo.diagnostics import printable

AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's folder.")]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", min=1, max=256, help="Processes.", show_default="the cores")
]


@contextmanager
def _building(jobs: int | None, consequence: str) -> Iterator[tuple[int, Callable[[Any, bool, int], None]]]:
    """Yield the number of workers, and a callback that shows each finished job as a bar or a line."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    from terrazzo.bundle.builder.variants import VerificationError
    from terrazzo.host.threads import allowed_cores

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


def build(
    recipe: Annotated[
        Path | None, typer.Argument(metavar="[build.toml]", help="The project's file, or its folder.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The bundle's folder.")] = None,
    ops: Annotated[str | None, typer.Option(help="Terrazzo's operators, such as linear,moe, or all.")] = None,
    targets: Annotated[
        str | None,
        typer.Option(
            help="Such as avx2,gfx950,sm_90, or the groups cpu, amd, nvidia and all.",
            show_default="the file's, or host",
        ),
    ] = None,
    init: Annotated[
        bool, typer.Option("--init", help="Start a project, here or in the folder given.")
    ] = False,
    jobs: Jobs = None,
    as_json: AsJson = False,
) -> None:
    """Compile and test kernels for many targets, into a bundle that loads without Terrazzo.

    Exit status: 0 built, 1 a test failed or a hazard was found, 2 bad input.
    """
    if init:
        from terrazzo.bundle.starter import start_project

        if output or ops or targets:
            raise ValueError("--init takes only a folder; set the rest in the build.toml that it writes")
        folder = recipe.parent if recipe and recipe.suffix == ".toml" else recipe or Path()
        written = ", ".join(map(str, start_project(folder)))
        typer.echo(f"Wrote {written}. Next: terrazzo build {folder / 'build.toml'} -o {folder / 'bundle'}")
        return
    from terrazzo.bundle.builder.build import describe, ship
    from terrazzo.bundle.builder.recipe import read_recipe

    chosen = read_recipe(recipe, ops, targets)
    if output is None:
        raise ValueError("--output is missing; name the bundle's folder, as in -o bundle")
    with _building(jobs, f"{output} is as it was") as (workers, progress):
        report = ship(chosen, output, workers, progress)
    typer.echo(json.dumps(report, indent=2) if as_json else describe(report))


def verify(
    folder: Folder,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build it again, and compare every file.")
    ] = False,
    source: Annotated[
        Path | None, typer.Option(help="For --rebuild: the project's folder.", show_default="the current one")
    ] = None,
    jobs: Jobs = None,
    as_json: AsJson = False,
) -> None:
    """Find changed, missing and extra files in a bundle.

    Exit status: 0 none, 1 findings, 2 bad input.
    """
    from terrazzo.bundle.store.folder import check_files

    if source is not None and not rebuild:
        raise ValueError("--source is given, but it serves only --rebuild")
    manifest, findings = check_files(folder)
    if rebuild and manifest is not None:
        from terrazzo.bundle.builder.build import check_rebuild

        with _building(jobs, "The source does not build") as (workers, progress):
            findings += check_rebuild(manifest, source, workers, progress)
    verdict = "findings" if findings else "clean"
    if as_json:
        listed = [each._asdict() for each in findings]
        typer.echo(json.dumps({"verdict": verdict, "findings": listed}, indent=2))
    elif findings or manifest is None:
        typer.echo(printable("\n".join(map(str, findings))))  # they name files that came from anywhere
    else:
        references = "the manifest, and a rebuild" if rebuild else "the manifest"
        typer.echo(f"{folder}: all {len(manifest['files'])} files match {references}")
    raise typer.Exit(EXIT_STATUSES[verdict])


def rollback(
    folder: Folder,
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="As `terrazzo build` lists it.")],
    target: Annotated[str, typer.Option("--target", "-t", help="Such as gfx950.")],
    to: Annotated[
        str | None,
        typer.Option(metavar="HASH", help="The start of a build's hash.", show_default="the previous build"),
    ] = None,
    reason: Annotated[str, typer.Option("--reason", "-m", help="Why, for the manifest.")] = "no reason given",
    as_json: AsJson = False,
) -> None:
    """Restore an earlier build of one kernel for one target, and record why."""
    from terrazzo.bundle.store.history import roll_back
    from terrazzo.bundle.store.manifest import SHORT

    record, notes = roll_back(folder, kernel, target, to, reason)
    if as_json:
        typer.echo(json.dumps({**record, "notes": notes}, indent=2))
    else:
        change = f"{record['withdrawn'][:SHORT]} -> {record['restored'][:SHORT]}"
        typer.echo(f"{kernel} for {target}: {change} ({reason})")
        for note in notes:
            typer.echo(f"Note: {note}")
