import json

import pytest
import tiers
from typer.testing import CliRunner

from terrazzo.cli import app


@tiers.slow
def test_each_kernel_is_checked_against_torch_and_timed(monkeypatch, quick_bench):
    pytest.importorskip("torch")
    from terrazzo.bench import plain

    monkeypatch.setattr(plain, "SIZES", [150])
    monkeypatch.setattr(plain, "ATTENTION_SHAPES", [(150, 32)])
    result = CliRunner().invoke(app, ["bench", "--plain", "--threads", "1", "--seconds", "1e-6", "--json"])
    goals = json.loads(result.stdout)["goals"]
    assert [goal["case"] for goal in goals] == [
        "matmul 150^3, 1 thread",
        "causal attention 8x150x32, 1 thread",
    ]
    assert all(goal["value"] > 0 for goal in goals)
