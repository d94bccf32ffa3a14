"""`terrazzo chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from terrazzo.cli.generate import MAX_NEW_TOKENS, show_text, timing_of
from terrazzo.cli.model_options import ModelOptions, with_model_options
from terrazzo.diagnostics import printable

_CLEAR = "/clear"


@with_model_options
def chat(
    model: ModelOptions,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option("--max-new-tokens", "-n", min=1, help="The most tokens of an answer.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy; above that, sample.")] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from this many tokens; 0 for all.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Sample from this much probability.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Drop tokens this much below the best.")
    ] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, discourage repeats.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Make sampling repeatable.")] = None,
) -> None:
    """Talk with a model, one line a message. Sampling follows the model's settings unless told otherwise."""
    from terrazzo.engine.interactive.conversation import Conversation
    from terrazzo.engine.prompts import ContextOverflow

    conversation = Conversation(
        model.checkpoint(),
        model.engine,
        system=system,
        dtype=model.dtype,
        max_new_tokens=min(max_new_tokens or MAX_NEW_TOKENS, MAX_NEW_TOKENS),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    for line in _messages():
        if line.strip() == _CLEAR:
            conversation.clear()
            continue
        try:
            result = conversation.reply(line, _Printer().show)
        except KeyboardInterrupt:
            typer.echo()
            typer.echo("Stopped.", err=True)
        except ContextOverflow as error:
            typer.echo(f"Not sent: {error}. Shorten it, or start again with {_CLEAR}.", err=True)
        except UnicodeError:
            typer.echo("Not sent: the message is not valid UTF-8.", err=True)
        else:
            typer.echo()
            typer.echo(timing_of(result), err=True)
            if result.prompt_tokens + result.new_tokens == conversation.engine.max_context:
                typer.echo(
                    f"The context is full, so the answer ends here. Start again with {_CLEAR}.", err=True
                )


class _Printer:
    """Prints reasoning to stderr, and the answer to stdout."""

    def __init__(self) -> None:
        self._was_reasoning = False

    def show(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning:
            typer.secho(printable(text), nl=False, err=True, dim=True)
        else:
            typer.echo("\n\n" * self._was_reasoning, nl=False, err=True)
            show_text(text)
        self._was_reasoning = is_reasoning


def _messages() -> Iterator[str]:
    """Yield the lines of stdin that are not blank. A terminal gets a prompt, with editing and history."""
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):  # some builds of Python lack it
            import readline  # noqa: F401
        typer.echo(f"Ctrl-C stops an answer, {_CLEAR} starts again, and Ctrl-D exits.", err=True)
    with suppress(EOFError):
        while True:
            if (line := input("> " * is_terminal).removesuffix("\r")).strip():
                yield line
    if is_terminal:
        typer.echo()
