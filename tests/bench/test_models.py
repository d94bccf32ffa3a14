import json

import pytest
import torch
from integrations import tiny_models as tiny
from integrations.adapter.model_pairs import PROMPTS, model_pair
from tiers import slow
from typer.testing import CliRunner

from terrazzo.bench import models
from terrazzo.bench.models import measure_accuracy
from terrazzo.cli import app

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(models, "NEW_TOKENS", 3)
    monkeypatch.setattr(models, "settle", lambda: None)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def bench(folder, *options):
    return CliRunner().invoke(app, ["bench", "--model", str(folder), "--threads", "1", *options])


@slow
@pytest.mark.parametrize(
    ("family", "settings", "goal"), [("llama", {}, "2.2x"), ("granitemoe", EXPERTS, "3x")]
)
def test_a_model_races_both_stock_models(tmp_path, family, settings, goal):
    folder = tiny.save_model(tmp_path, family, **settings)
    result = bench(folder, "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert list(report["times"]) == ["terrazzo", "load_model", "stock-f32", "stock-bf16"]
    assert all(len(each["decode"]) == models.ROUNDS and each["prefill"] for each in report["times"].values())
    assert 0 < report["accuracy"]["error"] < 1e-4
    assert goal in report["goals"][0].values()
    assert "Logits were checked at 63 positions" in bench(folder).stdout


@slow
def test_wrong_logits_are_noticed():
    ours, stock = model_pair()
    stock.model.layers[1].input_layernorm.weight.mul_(1.05)
    assert not measure_accuracy(ours, stock, PROMPTS[:1]).is_met


def test_a_quantised_model_is_refused(tmp_path):
    tiny.edit_config(tiny.save_model(tmp_path), quantization_config={"quant_method": "fp8"})
    result = bench(tmp_path)
    assert result.exit_code == 2 and "the float original" in result.stderr
