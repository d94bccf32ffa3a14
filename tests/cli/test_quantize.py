import errno
import json
import re
import signal
import threading

import pytest
from integrations import published
from integrations import tiny_models as tiny
from typer.testing import CliRunner

from terrazzo.checkpoints import quantizing
from terrazzo.cli import app


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("modèle à moi"))


def quantize(*arguments):
    return CliRunner().invoke(app, ["quantize", *map(str, arguments)])


def test_reports_and_replaces_only_when_forced(source, tmp_path):
    output = tmp_path / "[fp8] é"
    result = quantize(source, "--scheme", "fp8-block128", "-o", output)
    assert result.exit_code == 0, result.output
    assert str(output) in result.stdout
    assert "14 in fp8-block128" in result.stdout
    assert len(re.findall(r"^ +2\.\d\d%  model\.layers\.\d\.\w+\.\w+$", result.stdout, re.MULTILINE)) == 14

    result = quantize(source, "-o", output)
    assert result.exit_code == 2
    assert "--force" in result.stderr

    report = json.loads(quantize(source, "-o", output, "--force", "--json").stdout)
    assert 0.5 < report["output_bytes"] / report["source_bytes"] < 0.6
    assert min(report["errors"].values()) <= report["error"] <= max(report["errors"].values())

    assert "already quantised" in quantize(output, "-o", tmp_path / "twice").stderr


def test_being_stopped_leaves_nothing(source, tmp_path, monkeypatch):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread can handle signals")

    def stop(folder, groups):
        assert callable(signal.getsignal(signal.SIGTERM))  # or the tests would end here
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(quantizing, "write_weights", stop)
    assert quantize(source, "-o", tmp_path / "output").exit_code == 128 + signal.SIGTERM
    assert not any(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_experts_share_a_line(tmp_path):
    source = published.save_aligned(tmp_path / "source", "qwen3_moe")
    report = quantize(source, "-o", tmp_path / "fp8").stdout
    assert re.findall(r"%  .*experts\.(.*)", report) == ["*.gate_proj", "*.up_proj", "*.down_proj"]


def test_bad_input_is_one_line(source, tmp_path):
    for arguments, message in [
        ((tmp_path / "absent", "-o", tmp_path / "output"), "no folder"),
        ((source, "-o", tmp_path / "output", "--scheme", "fp7"), "fp8-block128"),
        ((source, "-o", source, "--force"), "holds the source"),
        ((source, "-o", source / "config.json"), "is a file"),
    ]:
        result = quantize(*arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert message in result.stderr
    assert not any(tmp_path.iterdir())


def test_a_full_disk_names_the_output(source, tmp_path, monkeypatch):
    def fill_disk(folder, groups):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(quantizing, "write_weights", fill_disk)
    result = quantize(source, "-o", tmp_path / "output")
    assert result.exit_code == 2
    assert f"No space left on device while writing: '{tmp_path / 'output'}'" in result.stderr
    assert not any(tmp_path.iterdir())


def test_names_in_the_report_stay_text(source, tmp_path):
    result = quantize(source, "-o", tmp_path / "[red]\x1b]0;title\x07")
    assert "[red]\\x1b]0;title\\x07" in result.stdout
