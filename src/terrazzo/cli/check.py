"""`terrazzo check`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from terrazzo.cli.errors import BAD_INPUT, EXIT_STATUSES
from terrazzo.diagnostics import printable

SHOWN = 10

WorkgroupSize = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Threads in the launch's 1-D workgroup; overrides the metadata."),
]


def check(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Code objects or offload bundles.")],
    kernel: Annotated[str | None, typer.Option(help="Check only the kernel of this name.")] = None,
    dynamic_lds: Annotated[int | None, typer.Option(min=0, help="Bytes of LDS that the launch adds.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Leave out a rule; repeatable.")
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help=f"Show each repeat, and more than {SHOWN} causes of a rule.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every finding.")] = False,
    sarif: Annotated[bool, typer.Option("--sarif", help="Print SARIF 2.1.0, with every finding.")] = False,
    fail_on: Annotated[
        Literal["high", "medium", "low", "never"], typer.Option(help="The lowest rank that gives status 1.")
    ] = "low",
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Accept what an earlier run's --json output has.")
    ] = None,
    suppress: Annotated[
        list[str] | None,
        typer.Option(metavar="SITE", help="Accept the finding with this site or address; repeatable."),
    ] = None,
    suppress_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Accept its sites: one a line, then any reason.")
    ] = None,
    workgroup_size: WorkgroupSize = None,
) -> None:
    """Find missing waits and hazards in AMD GPU binaries, without running them.

    Exit status: 0 clean, 1 findings, 2 bad input, 3 could not decide.
    """
    from terrazzo.verify.amd.checker import check_code_object, rules_named
    from terrazzo.verify.amd.checker.baseline import Baseline, read_suppressions, suppressions
    from terrazzo.verify.amd.checker.findings import RANKS
    from terrazzo.verify.amd.checker.sarif import as_sarif

    if as_json and sarif:
        raise ValueError("--json and --sarif both print the report: give one of them")
    ignored, known = rules_named(ignore or ()), Baseline.of(baseline)
    sites = suppressions(suppress or (), "--suppress") | (
        read_suppressions(suppress_file) if suppress_file else {}
    )
    lines = [f"{site} {reason}" for site, reason in sites.items()]
    result: dict[str, list[Any]] = {
        part: [] for part in ("findings", "undecided", "accepted", "kernels", "errors")
    }
    for file in files:
        try:
            report = check_code_object(file, kernel, dynamic_lds, ignored, known, lines, workgroup_size)
        except (ValueError, OSError) as error:  # One bad file does not hide the others' findings.
            typer.echo(printable(f"Error: {error}"), err=True)
            result["errors"].append({"file": str(file), "error": str(error)})
            continue
        for part, entries in report.as_json().items():
            result[part] += ({"file": str(file), **entry} for entry in entries)
        for checked in () if as_json or sarif else report.kernels:
            typer.echo(f"{printable(str(file))}: {checked.describe(None if show_all else SHOWN)}")
    for site in sorted(sites.keys() - {entry["accepted_by"] for entry in result["accepted"]}):
        typer.echo(f"Warning: no finding has the suppressed site {site}", err=True)

    ranks = Counter(finding["rank"] for finding in result["findings"])
    otherwise = "could not decide" if result["undecided"] else "clean"
    if as_json:
        verdict = "bad input" if result["errors"] else "findings" if ranks else otherwise
        typer.echo(json.dumps({"verdict": verdict, **result}, indent=2))
    elif sarif:
        typer.echo(json.dumps(as_sarif(result, baseline is not None), indent=2))
    elif ranks:
        causes = len({finding["cause"] for finding in result["findings"]})
        counts = ", ".join(f"{ranks[rank]} {rank}" for rank in RANKS)
        typer.echo(f"Findings: {counts}; of {causes} cause{'s' * (causes != 1)}")
    fails = fail_on != "never" and any(ranks[rank] for rank in RANKS[: RANKS.index(fail_on) + 1])
    raise typer.Exit(BAD_INPUT if result["errors"] else EXIT_STATUSES["findings" if fails else otherwise])
