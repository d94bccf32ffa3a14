"""Small projects for `terrazzo build`, and ways to use a bundle where Terrazzo cannot be imported."""

import os
import subprocess
import sys
from textwrap import dedent

from typer.testing import CliRunner

from terrazzo.cli import app

# Neither these packages nor a compiler can be found.
_BARE = """\
import os, sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["terrazzo", "llvmlite", "ziglang", "ml_dtypes"]))
os.environ["PATH"] = ""
import kernels, torch
from pytest import raises
folder = Path(sys.argv[1])
"""


def terrazzo(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def run_without_terrazzo(script, bundle):
    """The script has `kernels`, `torch`, `raises`, and the bundle's `folder`."""
    command = [sys.executable, "-c", _BARE + dedent(script), bundle]
    settings = {name: value for name, value in os.environ.items() if not name.startswith("TERRAZZO_")}
    result = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout
