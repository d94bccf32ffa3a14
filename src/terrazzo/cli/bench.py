"""`terrazzo bench`."""

from pathlib import Path
from typing import Annotated

import typer


def bench(
    op: Annotated[
        str | None,
        typer.Option(help="Operators, such as linear or moe. With --gpus: kernels.", show_default="all"),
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
        typer.Option(help="Instead: instruction counts beside Triton's, for these GPUs or 'all'."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Instead: decode and prefill of this checkpoint, beside stock transformers, "
            "or beside each --llama-bench, or alone with --peers none."
        ),
    ] = None,
    scheme: Annotated[str, typer.Option(help="What a float checkpoint is quantised to.")] = "fp8-block128",
    llama_bench: Annotated[
        list[Path] | None,
        typer.Option(help="With --model: the llama-bench of llama.cpp or ik_llama.cpp. May be repeated."),
    ] = None,
    gguf: Annotated[Path | None, typer.Option(help="The same model, for each --llama-bench.")] = None,
    precision: Annotated[
        str, typer.Option(help="With --llama-bench or --peers none: that of the engine's matrix products.")
    ] = "exact",
    head_scheme: Annotated[str | None, typer.Option(help="Likewise: quantise the output matrix too.")] = None,
    cases: Annotated[
        str | None,
        typer.Option(help="Likewise: prefill, decode, context, batch, or 'none'.", show_default="all"),
    ] = None,
    rounds: Annotated[int, typer.Option(help="Likewise: how often the contenders take turns.")] = 3,
    text: Annotated[
        Path | None, typer.Option(help="Likewise: also measure each side's KL divergence, on this text.")
    ] = None,
    original: Annotated[
        str | None, typer.Option(help="For --text: the float model, if --model is quantised.")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="Instead: start-up, batching and prefix reuse, on this checkpoint.")
    ] = None,
    long_context: Annotated[
        bool, typer.Option("--long-context", help="Instead: DeepSeek's sparse layers, up to 32,000 tokens.")
    ] = False,
    tensorflow: Annotated[
        bool, typer.Option("--tensorflow", help="Instead: the TensorFlow device beside TensorFlow's CPU.")
    ] = False,
    streams: Annotated[
        bool, typer.Option("--streams", help="Instead: what double buffering wins, and a launch's cost.")
    ] = False,
    emulator: Annotated[
        str | None, typer.Option(help="Instead: the emulator's speed on two GEMMs, for these GPUs or 'all'.")
    ] = None,
    bundles: Annotated[
        bool, typer.Option("--bundles", help="Instead: a bundle's operators beside the JIT's.")
    ] = False,
    plain: Annotated[
        bool, typer.Option("--plain", help="Instead: the examples' matmul and attention, beside PyTorch's.")
    ] = False,
    estimates: Annotated[
        Path | None,
        typer.Option(help="Instead: estimate the time of each of AITER's GEMMs in this CSV file."),
    ] = None,
    binaries: Annotated[Path | None, typer.Option(help="With --estimates: a checkout of AITER.")] = None,
    aiter: Annotated[
        Path | None,
        typer.Option(
            help="Instead: estimate our times on AMD's GPUs, beside those of this checkout's binaries."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the times to a .png, .svg or .pdf.")] = None,
) -> None:
    """Time each operator beside each installed peer, or run another suite. Lists are comma-separated.

    Exit status: 0 fine, 1 a result of Terrazzo's was wrong, 2 bad input.
    """
    options = dict(locals())
    from terrazzo.bench import harness

    raise typer.Exit(harness.main(harness.Options(**options)))
