"""`terrazzo diff`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from terrazzo.cli.check import WorkgroupSize
from terrazzo.cli.errors import EXIT_STATUSES

SHOWN = 20

# Git gives a driver a path, then the file, the hash and the mode of each side; for a rename, two more.
_FROM_GIT = (7, 9)


def diff(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="OLD NEW", help="Code objects, offload bundles, or the folders of two bundles."
        ),
    ],
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Show more than {SHOWN} entries of a kind.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every entry.")] = False,
    workgroup_size: WorkgroupSize = None,
    grid: Annotated[
        str | None, typer.Option(help="Also estimate each side's time, for this grid, such as 32,16.")
    ] = None,
    args: Annotated[
        str, typer.Option(help="With --grid: the arguments, such as 'bf16[4096,7168] i32=4096 null'.")
    ] = "",
    kernel: Annotated[str | None, typer.Option(help="With --grid: the kernel, if there are several.")] = None,
    dynamic_lds: Annotated[int, typer.Option(help="With --grid: the launch's bytes of LDS.")] = 0,
) -> None:
    """Show what changed between two AMD GPU binaries, or two bundles. It also serves git as a diff driver.

    Exit status: 0 no finding gained, 1 findings gained, 2 bad input, 3 could not decide.
    """

    def show(*paths: str) -> str:
        changes = _compared(*paths, workgroup_size=workgroup_size)
        estimates = {} if grid is None else _estimates(paths, kernel, grid, workgroup_size, args, dynamic_lds)
        if as_json:
            times = {"estimates": {side: each.as_json() for side, each in estimates.items()}}
            text = json.dumps(changes.as_json() | (times if estimates else {}), indent=2, default=str)
        else:
            lines = [f"{side.title()}: {each}" for side, each in estimates.items()]
            text = "\n".join([changes.describe(None if show_all else SHOWN), *lines])
        typer.echo(text)
        return str(changes.verdict)

    if grid is None and (args or kernel or dynamic_lds):
        raise ValueError("--args, --kernel and --dynamic-lds describe a launch, and need its --grid")
    if len(files) == 2:
        raise typer.Exit(EXIT_STATUSES[show(*files)])
    if len(files) == 1 and "GIT_DIFF_PATH_TOTAL" in os.environ:
        typer.echo(f"* Unmerged path {files[0]}")
    elif len(files) in _FROM_GIT:
        # Git gives up at a driver's first failure, so here the status is always 0.
        typer.echo(f"diff --terrazzo a/{files[0]} b/{files[7] if len(files) > 7 else files[0]}")
        try:
            show(files[1], files[4])
        except ValueError as error:
            typer.echo(f"Cannot compare: {error}")
    else:
        raise ValueError(f"diff takes two files, OLD and NEW, but got {len(files)}")


def _estimates(
    paths: tuple[str, ...], kernel: str | None, grid: str, block: int | None, args: str, dynamic_lds: int
) -> dict[str, Any]:
    from terrazzo.bundle.compiling.arguments import launch_arguments
    from terrazzo.verify import EmulationError, estimate

    if block is None or not all(size.isdecimal() for size in grid.split(",")):
        raise ValueError("--grid takes counts of workgroups, such as 32,16, and needs --workgroup-size")
    launch = [int(size) for size in grid.split(",")], block, launch_arguments(args), dynamic_lds
    try:
        return {
            side: estimate(path, kernel, *launch) for side, path in zip(("old", "new"), paths, strict=True)
        }
    except EmulationError as error:
        raise ValueError(str(error)) from None


def _compared(*paths: str, workgroup_size: int | None) -> Any:
    if any(map(os.path.isdir, paths)):
        from terrazzo.bundle.store.comparison import BundleDiff

        return BundleDiff(*map(Path, paths))
    from terrazzo.verify.amd.diff import diff_code_objects

    old, new = (None if path in (os.devnull, "/dev/null") else path for path in paths)
    return diff_code_objects(old, new, workgroup_size)
