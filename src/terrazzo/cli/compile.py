"""`terrazzo compile`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from terrazzo.cli.errors import EXIT_STATUSES


def compile(
    source: Annotated[str, typer.Argument(help="linear, or FILE.py:NAME for a kernel or program of yours.")],
    target: Annotated[str, typer.Option("--target", "-t", help="The GPU, such as gfx950 or sm_90.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Types and constants for FILE.py:NAME, such as 'x=bf16[:,:]' block=128. "
            "By default, those of the file's own first call."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the binary here, or with --emit the text.")
    ] = None,
    emit: Annotated[
        Literal["ir", "thread-ir", "source", "llvm", "asm"] | None,
        typer.Option(help="Give this stage as text, instead of the binary and the report."),
    ] = None,
    activations: Annotated[str, typer.Option(help="linear: a scheme, or f32, bf16 or f16.")] = "fp8-group128",
    weights: Annotated[str, typer.Option(help="linear: a scheme, or f32, bf16 or f16.")] = "fp8-block128",
    scales: Annotated[Literal["f32", "e8m0"], typer.Option(help="linear: the dtype of the scales.")] = "f32",
    fnuz: Annotated[bool, typer.Option("--fnuz", help="linear: FP8 codes are e4m3fnuz, not e4m3fn.")] = False,
    preshuffled: Annotated[bool, typer.Option("--preshuffled", help="linear: for packed weights.")] = False,
    bias: Annotated[str | None, typer.Option(help="linear: the dtype of a bias.")] = None,
    out_dtype: Annotated[
        str | None, typer.Option(help="linear: of the result.", show_default="as tz.ops.linear")
    ] = None,
    shape: Annotated[
        str, typer.Option(help="linear: the MxNxK whose time is estimated, for AMD.")
    ] = "4096x4096x7168",
    as_json: Annotated[bool, typer.Option("--json", help="Report as JSON.")] = False,
    brief: Annotated[
        bool, typer.Option("--brief", help="Leave out hot paths, specialised variants and the estimate.")
    ] = False,
    specialized: Annotated[
        bool,
        typer.Option(
            "--specialized", help="Give the variants for aligned arguments, not the general kernels."
        ),
    ] = False,
) -> None:
    """Build a GPU binary, with no GPU, and report its registers, LDS, occupancy, hot loops and time.

    Exit status: 0 fine, 1 the checker found hazards in the binary, 2 bad input.
    """
    from terrazzo.bundle.compiling.arguments import LinearOptions
    from terrazzo.bundle.compiling.compilation import check_output, compile_source

    if output is not None:
        check_output(output, source)
    options = LinearOptions(activations, weights, scales, fnuz, preshuffled, bias, out_dtype, shape)
    estimates = not brief and (as_json or not emit)
    compilation = compile_source(source, arguments or [], target, options, specialized, estimates)
    text = compilation.text(emit) if emit else None
    if output is not None:
        output.write_bytes(compilation.link() if text is None else text.encode())
    if as_json:
        typer.echo(
            json.dumps(compilation.as_dict(brief=brief) | ({} if text is None else {"text": text}), indent=2)
        )
    elif text is None:
        typer.echo(compilation.describe(brief=brief))
    elif output is None:
        typer.echo(text)
    is_built = as_json or emit in (None, "asm")
    if is_built and compilation.hazards and compilation.hazards.findings:
        typer.echo(f"Error: {compilation.hazards.refusal()}", err=True)
        raise typer.Exit(EXIT_STATUSES["findings"])
