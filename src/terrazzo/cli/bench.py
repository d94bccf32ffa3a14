"""`terrazzo bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer


def bench(
    op: Annotated[
        str | None, typer.Option(help="Operators, such as linear or moe.", show_default="all")
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(help="Weight shapes as NxK, such as 576x1536.", show_default="DeepSeek-sized"),
    ] = None,
    m: Annotated[
        str | None, typer.Option("--m", "-m", help="Rows of activations.", show_default="1 to 16, and 512")
    ] = None,
    threads: Annotated[str, typer.Option(help="Thread counts; 'all' is every allowed core.")] = "1,all",
    peers: Annotated[
        str | None, typer.Option(help="Peers or their packages, or 'none'.", show_default="all installed")
    ] = None,
    seconds: Annotated[float, typer.Option(help="Time for each case, shared by its contenders.")] = 1.0,
    probes: Annotated[bool, typer.Option(help="Also measure call overhead, first calls and memory.")] = True,
    gpus: Annotated[
        str | None,
        typer.Option(help="Instead: static figures of the GEMM beside Triton's, for these GPUs or 'all'."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Instead: decode and prefill of this float checkpoint, beside stock transformers."),
    ] = None,
    scheme: Annotated[str, typer.Option(help="What --model is quantised to.")] = "fp8-block128",
    tensorflow: Annotated[
        bool, typer.Option("--tensorflow", help="Instead: the TensorFlow device beside TensorFlow's CPU.")
    ] = False,
    streams: Annotated[
        bool, typer.Option("--streams", help="Instead: what double buffering wins, and a launch's cost.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the times to a .png, .svg or .pdf.")] = None,
) -> None:
    """Time each operator beside each installed peer. Lists are comma-separated."""
    from rich.console import Console

    if (model is not None) + (gpus is not None) + tensorflow + streams > 1:
        raise ValueError("--model, --gpus, --tensorflow and --streams are separate benchmarks; give one")
    if model is not None:
        if (op, shape, m, gpus, peers, plot) != (None,) * 6:
            raise ValueError("--model takes only --scheme, --threads and --json")
        _bench_model(model, scheme, threads, as_json)
        return
    if tensorflow or streams:
        name = "tensorflow" if tensorflow else "streams"
        if (op, shape, m, peers, gpus, plot, threads) != (*[None] * 6, "1,all"):
            raise ValueError(f"--{name} has fixed problems and no plot; it takes --seconds and --json")
        (_bench_tensorflow if tensorflow else _bench_streams)(seconds, as_json)
        return
    if gpus is not None:
        if (op, shape, m, plot) != (None,) * 4:
            raise ValueError(
                "--gpus has one fixed problem and no plot; leave out --op, --shape, -m and --plot"
            )
        _bench_gpus(gpus, peers, as_json)
        return

    from terrazzo.bench.plot import check_plot_file, save_plot
    from terrazzo.bench.run import run
    from terrazzo.bench.settings import parse_settings
    from terrazzo.bench.tables import report_tables

    settings = parse_settings(
        operators=op, shapes=shape, batches=m, threads=threads, peers=peers, seconds=seconds, probes=probes
    )
    if plot is not None:
        check_plot_file(plot)
    report = run(settings, progress=lambda message: typer.echo(message, err=True))
    if as_json:
        typer.echo(report.to_json())
    else:
        Console().print(report_tables(report))
    if plot is not None:
        save_plot(report, plot)
    if not report.terrazzo_correct:
        raise typer.Exit(1)


def _bench_tensorflow(seconds: float, as_json: bool) -> None:
    from rich.console import Console

    from terrazzo.bench.settings import parse_settings
    from terrazzo.bench.tables import goals_table
    from terrazzo.bench.tensorflow.run import run

    report = run(parse_settings(seconds=seconds).seconds, lambda message: typer.echo(message, err=True))
    if as_json:
        typer.echo(report.to_json())
    else:
        Console().print(goals_table(report.goals))
    if not report.is_correct:
        raise typer.Exit(1)


def _bench_streams(seconds: float, as_json: bool) -> None:
    from rich.console import Console

    from terrazzo.bench.settings import parse_settings
    from terrazzo.bench.streams import run
    from terrazzo.bench.tables import goals_table

    goals = run(parse_settings(seconds=seconds).seconds, lambda message: typer.echo(message, err=True))
    if as_json:
        typer.echo(json.dumps({"goals": [asdict(goal) for goal in goals]}, indent=2))
    else:
        Console().print(goals_table(goals))


def _bench_gpus(gpus: str, peers: str | None, as_json: bool) -> None:
    from rich.console import Console

    from terrazzo.bench.gpu.run import run
    from terrazzo.bench.gpu.tables import report_tables

    report = run(gpus, peers, progress=lambda message: typer.echo(message, err=True))
    if as_json:
        typer.echo(report.to_json())
    else:
        Console().print(report_tables(report))


def _bench_model(model: str, scheme: str, threads: str, as_json: bool) -> None:
    from rich.console import Console

    from terrazzo.bench.models.run import run
    from terrazzo.bench.models.tables import report_tables
    from terrazzo.bench.settings import parse_settings

    count = max(parse_settings(threads=threads).threads)
    report = run(model, scheme, count, progress=lambda message: typer.echo(message, err=True))
    if as_json:
        typer.echo(report.to_json())
    else:
        Console().print(report_tables(report))
    if not report.accuracy.is_met:
        raise typer.Exit(1)
