import json
import subprocess
import sys

import numpy as np
from typer.testing import CliRunner

from terrazzo.bench import environment
from terrazzo.cli import app


def info(*arguments):
    result = CliRunner().invoke(app, ["info", *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_json():
    facts = json.loads(info("--json"))
    assert facts["path"] in facts["paths"]
    assert "fp8-block128" in facts["schemes"]
    assert facts["peers"]["numpy"] == np.__version__
    assert set(facts["cache"]) == {"folder", "entries", "bytes", "writable"}
    assert isinstance(facts["gpus"], list) and {"gfx950", "sm_90"} <= set(facts["toolchains"])


def test_the_table_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(environment, "EXTRAS", {"plot": ("no-such-package",)})
    monkeypatch.setattr(environment, "PEERS", ("no-such-peer",))
    text = info()
    for expected in (
        "LLVM",
        "NUMA",
        "Cache",
        "fp8-block128",
        'pip install ".[plot]"',
        "no-such-peer not installed",
    ):
        assert expected in text


def test_no_peer_is_imported():
    script = (
        "import sys; from terrazzo.bench.environment import describe_environment; describe_environment();"
        "print({'torch', 'openvino', 'numkong', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
