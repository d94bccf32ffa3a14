"""`terrazzo quantize`."""

import json
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from terrazzo.diagnostics import printable
from terrazzo.formats import SCHEMES

if TYPE_CHECKING:
    from terrazzo.checkpoints.quantizing import Report


def quantize(
    model: Annotated[str, typer.Argument(help="A folder or a Hugging Face hub name, with float weights.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    scheme: Annotated[str, typer.Option(help=f"One of {', '.join(SCHEMES)}.")] = "fp8-block128",
    force: Annotated[
        bool, typer.Option("--force", help="Replace a checkpoint in the output folder.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")] = None,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="TEXTFILE", help="Choose codes by GPTQ, on this UTF-8 text.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(help="The most tokens to calibrate on; by default 16,384.")
    ] = None,
    evaluate: Annotated[
        Path | None,
        typer.Option(
            metavar="TEXTFILE",
            help="Measure the KL divergence on this text. By default it is measured on a short built-in "
            "sample, or on the last fifth of the text to calibrate on, which is then held out.",
        ),
    ] = None,
) -> None:
    """Write a model as a quantised checkpoint: Hugging Face FP8, compressed-tensors or MXFP4."""
    from rich.console import Console
    from rich.progress import Progress

    from terrazzo.integrations.transformers.quantize import quantize_checkpoint

    console = Console(stderr=True)
    progress = Progress(console=console, transient=True)
    task = progress.add_task("Quantising")

    def show_progress(done: int, total: int) -> None:
        progress.update(task, completed=done, total=total)
        if done == total:
            progress.update(task, description="Measuring the KL divergence")
        if console.is_terminal:
            progress.start()  # Only now, since a download draws bars of its own.

    try:
        with _unwinding_when_stopped():
            report = quantize_checkpoint(
                model,
                output,
                scheme,
                force=force,
                revision=revision,
                calibration_text=calibrate,
                calibration_tokens=calibration_tokens,
                evaluation_text=evaluate,
                measure=True,
                on_progress=show_progress,
            )
    finally:
        if progress.live.is_started:
            progress.stop()
    text = json.dumps(asdict(report), indent=2) if as_json else f"{_layers(report)}\n\n{_summary(report)}"
    typer.echo(printable(text))


@contextmanager
def _unwinding_when_stopped() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the gigabytes in a staging folder are removed."""
    with ExitStack() as undoing:
        for each in (signal.SIGTERM, signal.SIGHUP):
            if (
                signal.getsignal(each) is signal.SIG_DFL
                and threading.current_thread() is threading.main_thread()
            ):
                signal.signal(each, lambda number, frame: sys.exit(128 + number))
                undoing.callback(signal.signal, each, signal.SIG_DFL)
        yield


def _layers(report: "Report") -> str:
    """List each layer's error. A layer's experts share one line, with the worst of theirs."""
    errors: dict[str, float] = {}
    for name, error in report.errors.items():
        layer = re.sub(r"(?<=experts\.)[0-9]+", "*", name.removesuffix(".weight"))
        errors[layer] = max(error, errors.get(layer, 0))
    return "\n".join(f"{error:7.2%}  {layer}" for layer, error in errors.items())


def _summary(report: "Report") -> str:
    from rich.filesize import decimal

    worst, worst_error = max(report.errors.items(), key=lambda item: item[1])
    share = report.output_bytes / report.source_bytes
    summary = (
        f"Wrote    {report.output} ({report.format})\n"
        f"Tensors  {len(report.errors)} in {report.scheme}, {report.float_tensors} left as they were\n"
        f"Size     {decimal(report.source_bytes)} -> {decimal(report.output_bytes)} ({share:.0%})\n"
        f"Error    {report.error:.2%} relative L2; at worst {worst_error:.2%}, in {worst}"
    )
    if report.calibration_text is not None:
        summary += f"\nGPTQ     on {report.calibration_tokens:,} tokens of {report.calibration_text}"
    if report.uncalibrated:
        summary += f"; {len(report.uncalibrated)} tensors not calibrated, such as {report.uncalibrated[0]}"
    if report.kl_divergence is None:
        summary += f"\nKL       not measured: {report.kl_skipped}"
    else:
        summary += (
            f"\nKL       {report.kl_divergence:.3g} mean divergence from the original, "
            f"over {report.kl_tokens:,} tokens of {report.kl_text}"
        )
    if report.misfits:
        summary += (
            f"\nSkipped  {len(report.misfits)} whose rows the scheme's groups do not divide, "
            f"such as {report.misfits[0]}"
        )
    return summary
