from types import SimpleNamespace

import pytest
from integrations import tiny_models as tiny

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.formats import get_scheme
from terrazzo.integrations.distributed.plan import Plan
from terrazzo.integrations.transformers.load import apply_scheme
from terrazzo.integrations.transformers.skeleton import build_skeleton


@pytest.mark.parametrize(
    ("model_type", "settings", "scheme", "messages"),
    [
        ("llama", {}, None, []),
        (
            "llama",
            {"head_dim": 16},
            "fp8-block128",
            ["model.layers.*.self_attn: whole on every rank, with too"],
        ),
        (
            "phi3",
            {},
            None,
            ["qkv_proj, model.layers.*.mlp.gate_up_proj, model.layers.*.mlp.down_proj: gathered"],
        ),
        ("gpt2", {}, None, ["whole on every rank, since a Conv1D cannot be split"]),
        ("bloom", {"slow_but_exact": True}, None, ["since the model's code reads the weight", "gathered"]),
    ],
)
def test_what_is_not_split_well_is_named(tmp_path, caplog, model_type, settings, scheme, messages):
    skeleton = build_skeleton(Checkpoint(tiny.save_model(tmp_path, model_type, **settings)))
    if scheme:
        apply_scheme(skeleton, get_scheme(scheme))
    caplog.clear()
    Plan(skeleton, SimpleNamespace(rank=0, count=2)).split_tensors()
    assert len(caplog.messages) == len(messages)
    assert all(message in caplog.text for message in messages)
