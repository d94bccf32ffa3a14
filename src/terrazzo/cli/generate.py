"""`terrazzo generate`."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

import typer

from terrazzo.diagnostics import printable


def _stream(text: str) -> None:
    """Print the model's text: unchanged to a pipe, and without control codes to a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def generate(
    model: Annotated[str, typer.Argument(help="A folder or a Hugging Face hub name.")],
    prompt: Annotated[str, typer.Argument(help="What to ask, or the text to continue.")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="Stop here.")] = 256,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")] = None,
    scheme: Annotated[str | None, typer.Option(help="Quantise a float model while loading it.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], typer.Option(help="Of activations.")
    ] = "float32",
    precision: Annotated[Literal["exact", "fast"], typer.Option(help="Of matrix products.")] = "exact",
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy; above that, sample.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Make sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the chat template, if the model has one.")] = True,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, all allowed cores.")] = None,
    rank_timeout: Annotated[float, typer.Option(help="Under torchrun, seconds to wait for a rank.")] = 120,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print text and timings as JSON at the end.")
    ] = False,
) -> None:
    """Stream a model's answer to a prompt, then print tokens a second."""
    from terrazzo.integrations.transformers.generate import Generation, generate_text

    run: Callable[..., Generation | None] = generate_text
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        from terrazzo.integrations.distributed.generate import generate_on_ranks

        run = partial(generate_on_ranks, timeout=rank_timeout)
    result = run(
        model,
        prompt,
        revision=revision,
        scheme=scheme,
        dtype=dtype,
        precision=precision,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        chat=chat,
        threads=threads,
        on_text=(lambda text: None) if as_json else _stream,
    )
    if result is None:
        return
    if as_json:
        typer.echo(json.dumps(asdict(result), indent=2))
        return
    rate = "" if result.tokens_per_second is None else f", then {result.tokens_per_second:.1f} tokens/s"
    typer.echo()
    typer.echo(
        f"Tokens: {result.prompt_tokens} in, {result.new_tokens} out. "
        f"First after {result.first_token_seconds:.2f} s{rate}.",
        err=True,
    )
