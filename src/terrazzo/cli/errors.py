"""Exit statuses, and the wrapper that ends any command's bad input with one line and status 2."""

import functools
from collections.abc import Callable

import typer

from terrazzo.diagnostics import printable

BAD_INPUT = 2
EXIT_STATUSES = {"clean": 0, "findings": 1, "could not decide": 3}

_EXTRAS = {
    "accelerate": "models",
    "backports": "gpu",
    "cuda": "cuda",
    "elftools": "gpu",
    "huggingface_hub": "engine",
    "jinja2": "engine",
    "matplotlib": "plot",
    "msgpack": "gpu",
    "tokenizers": "engine",
    "torch": "models",
    "transformers": "models",
    "ziglang": "gpu",
}


def reporting_bad_input(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(*args: object, **kwargs: object) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # The reader left, as `head` does; typer exits quietly.
        except (ValueError, TypeError, OSError, ImportError) as error:
            typer.echo(f"Error: {printable(_one_line(error))}", err=True)
            raise typer.Exit(BAD_INPUT) from None

    return guarded


def _one_line(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if package in _EXTRAS:
            return f'{package} is missing: run pip install ".[{_EXTRAS[package]}]" in the Terrazzo checkout'
    return " ".join(line.strip() for line in str(error).splitlines() if line.strip())
