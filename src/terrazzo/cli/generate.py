"""`terrazzo generate`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from terrazzo.cli.model_options import ModelOptions, with_model_options
from terrazzo.diagnostics import printable

if TYPE_CHECKING:
    from terrazzo.engine.interactive.answer import Generation

MAX_NEW_TOKENS = 2**31 - 1


def show_text(text: str) -> None:
    """Print the model's text: unchanged to a pipe, and without control codes to a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def timing_of(result: "Generation") -> str:
    rate = "" if result.tokens_per_second is None else f", then {result.tokens_per_second:.1f} tokens/s"
    counts = f"Tokens: {result.prompt_tokens} in, {result.new_tokens} out."
    return f"{counts} First after {result.first_token_seconds:.2f} s{rate}."


@with_model_options
def generate(
    model: ModelOptions,
    prompt: Annotated[str, typer.Argument(help="What to ask, or the text to continue.")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="Stop here.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy; above that, sample.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Make sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the chat template, if the model has one.")] = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print text and timings as JSON at the end.")
    ] = False,
) -> None:
    """Stream a model's answer to a prompt, then print tokens a second."""
    options = {
        "max_new_tokens": min(max_new_tokens, MAX_NEW_TOKENS),
        "temperature": temperature,
        "seed": seed,
        "chat": chat,
        "dtype": model.dtype,
        "on_text": (lambda text: None) if as_json else show_text,
    }
    result = _on_engine_if_possible(model, prompt, options)
    if result is None:
        return
    if as_json:
        typer.echo(json.dumps(asdict(result), indent=2))
        return
    typer.echo()
    typer.echo(timing_of(result), err=True)


def _on_engine_if_possible(model: ModelOptions, prompt: str, options: dict[str, Any]) -> "Generation | None":
    from terrazzo.engine.interactive.answer import generate_on_engine
    from terrazzo.models.config import Unsupported

    try:
        return generate_on_engine(model.checkpoint(), prompt, model.engine, **options)
    except Unsupported as error:
        reason = str(error)
    _refuse_engine_options(model, reason)
    if not model.is_follower:
        typer.echo(printable(f"Falling back on transformers: {reason}"), err=True)
    options |= {name: getattr(model, name) for name in ("revision", "scheme", "precision", "threads")}
    if model.launch is not None:
        return model.launch.generate_on_transformers(reason, model.name, prompt, **options)
    from terrazzo.integrations.transformers.generate import generate_text

    return generate_text(model.name, prompt, **options)


def _refuse_engine_options(model: ModelOptions, reason: str) -> None:
    if model.head_scheme is not None or model.device != "cpu":
        raise ValueError(
            f"{'--device' if model.head_scheme is None else '--head-scheme'} needs the engine, but {reason}"
        )
