import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import typer
from safetensors.numpy import save_file

from terrazzo.cli import main
from terrazzo.cli.errors import reporting_bad_input


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_version():
    result = python("-m", "terrazzo", "--version")
    assert (result.returncode, result.stdout) == (0, f"terrazzo {version('terrazzo')}\n")


def test_help_imports_no_model_library():
    result = python("-X", "importtime", "-m", "terrazzo", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "quantize" in result.stdout and "generate" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "matplotlib"}


@pytest.mark.parametrize(("package", "extra"), [("torch", "models"), ("tokenizers", "engine")])
def test_missing_extra_says_what_to_install(tmp_path, package, extra):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    save_file({"weight": np.zeros(1, np.float32)}, tmp_path / "model.safetensors")
    code = f"import sys; sys.modules['{package}'] = None; from terrazzo.cli import main; main()"
    result = python("-c", code, "generate", str(tmp_path), "hello")
    assert result.returncode == 2
    remedy = f'run pip install ".[{extra}]" in the Terrazzo checkout'
    assert result.stderr.splitlines()[-1] == f"Error: {package} is missing: {remedy}"


@pytest.mark.parametrize("arguments", [["nonsense"], ["quantize"], ["generate", ".", "hello", "-n", "0"]])
def test_bad_usage_is_status_2(arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == 2


@pytest.mark.parametrize("kind", [ValueError, TypeError, OSError, ImportError])
def test_bad_input_is_one_line(capsys, kind):
    def command():
        raise kind("first [part]\n\n  second")

    with pytest.raises(typer.Exit) as stopped:
        reporting_bad_input(command)()
    assert stopped.value.exit_code == 2
    assert capsys.readouterr().err == "Error: first [part] second\n"
