import json

import pytest
from integrations import tiny_models as tiny
from tiers import slow
from typer.testing import CliRunner

from terrazzo.bench import engine, long_context
from terrazzo.cli import app


def bench(*options):
    return CliRunner().invoke(app, ["bench", *map(str, options), "--threads", "1", "--json"])


@slow
def test_every_goal_of_the_engine_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "ROUNDS", 1)
    tiny.save_tokenizer(tiny.save_model(tmp_path, max_position_embeddings=2048))
    result = bench("--engine", tmp_path)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert len(report["goals"]) == 4
    assert 0 < report["seconds"]["step_in_kernels"] < report["seconds"]["step"]


def test_a_model_with_a_short_context_is_refused(tmp_path):
    result = bench("--engine", tiny.save_model(tmp_path))
    assert result.exit_code == 2 and "a context of 64 tokens" in result.stderr


@slow
@pytest.mark.parametrize("name", long_context.MODELS)
def test_the_indexer_is_timed_apart(name, monkeypatch):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 8, "index_topk": 16}
    sizes |= {"num_key_value_heads": 1 if "V4" in name else 8, "q_lora_rank": 128, "o_lora_rank": 128}
    monkeypatch.setattr(long_context, "MODELS", {name: long_context.MODELS[name] | sizes})
    monkeypatch.setattr(long_context, "CONTEXTS", (200, 700))
    result = bench("--long-context")
    assert result.exit_code == 0, result.output
    steps = json.loads(result.stdout)["steps"]
    assert len(steps) == 4 and all(each["indexer"] > 0 and each["rest"] > 0 for each in steps)
    assert steps[0]["cache_bytes"] < steps[1]["cache_bytes"]
