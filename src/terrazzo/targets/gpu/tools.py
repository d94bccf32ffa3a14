"""Finding and running external tools: assemblers, linkers and C compilers.

The standard modules for that are slow to import, so each is loaded by the first compile that needs it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from terrazzo.lang.errors import CompileError

_TIME_LIMIT_SECONDS = 600
_SHOWN_CHARACTERS = 2000


def _missing(package: str, extra: str) -> ImportError:
    return ImportError(f'{package} is missing: run pip install ".[{extra}]" in the Terrazzo checkout')


@cache
def installed_tool(package: str, pattern: str, extra: str) -> tuple[Path, str]:
    """Return the package's own program that matches `pattern`, and the package's version."""
    from importlib import metadata

    try:
        distribution = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        raise _missing(package, extra) from None
    root, record = Path(str(distribution.locate_file(""))), distribution.read_text("RECORD")
    # NVIDIA's wheels for CUDA 12 and 13 share one folder, so a match may be another package's.
    found = sorted(
        path for path in root.glob(pattern) if not record or f"{path.relative_to(root).as_posix()}," in record
    )
    if not found:
        raise _missing(package, extra)
    return found[-1], distribution.version


@contextmanager
def work_folder() -> Iterator[Path]:
    """Make a temporary folder for tools. Give them relative names, so that no path enters a binary."""
    import tempfile

    try:
        with tempfile.TemporaryDirectory(prefix="terrazzo-") as folder:
            yield Path(folder)
    except OSError as error:
        raise CompileError(f"cannot build a binary in the temporary folder: {error}") from None


def run_tool(role: str, folder: Path, *command: str | Path) -> str:
    """Run a tool and return its output. The environment is withheld, since variables could add options."""
    import subprocess

    try:
        result = subprocess.run(
            command,
            cwd=folder,
            env={"TMPDIR": str(folder), "HOME": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIME_LIMIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"cannot run {role}: {error}") from None
    output = result.stdout.decode(errors="replace")
    if result.returncode:
        reason = output.strip()[:_SHOWN_CHARACTERS] or f"it ended with status {result.returncode}"
        raise CompileError(f"{role} failed: {reason}")
    return output
