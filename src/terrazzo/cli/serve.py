"""`terrazzo serve`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from terrazzo.cli.model_options import ModelOptions, with_model_options
from terrazzo.diagnostics import needing_extra, printable


@with_model_options
def serve(
    model: ModelOptions,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TERRAZZO_API_KEY", help="Require this bearer token.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    chat_template: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A Jinja file, in place of the model's.")
    ] = None,
    tool_format: Annotated[str | None, typer.Option(help="By default, the chat template's.")] = None,
    max_context: Annotated[int | None, typer.Option(min=1, help="Tokens of prompt and answer.")] = None,
    max_sequences: Annotated[int, typer.Option(min=1, help="How many run at once.")] = 64,
    max_queue: Annotated[int, typer.Option(min=0, help="How many more may wait.")] = 256,
    max_step_tokens: Annotated[int, typer.Option(min=1, help="A longer prompt goes in chunks.")] = 512,
    kv_cache_bytes: Annotated[
        int | None, typer.Option(min=1, help="By default, half of what is free.")
    ] = None,
    prefix_cache: Annotated[bool, typer.Option(help="Reuse the prefixes of earlier requests.")] = True,
    drain_timeout: Annotated[float, typer.Option(min=0, help="Seconds to finish in, after SIGTERM.")] = 60,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    with needing_extra("serve"):
        from terrazzo.engine.server import serving

    name = printable(served_model_name or model.name)
    settings = serving.Settings(name, api_key, max_queue, drain_timeout, chat_template, tool_format)
    load = partial(
        model.engine,
        kv_cache_bytes=kv_cache_bytes,
        max_context=max_context,
        max_sequences=max_sequences,
        max_step_tokens=max_step_tokens,
        prefix_cache=prefix_cache,
    )
    if model.is_follower:
        load()  # It never returns, so only rank 0 takes the port.
    with serving.listen(host, port) as listener:
        server = serving.Server(load(), settings)
        server.run_until_signalled(listener, lambda url: typer.echo(f"Serving {name} at {url}"))
    if server.worker.failure:
        raise typer.Exit(1)
