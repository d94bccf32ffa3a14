"""`precision="int8"` reaches the linear layers and the experts, through each way of running a model."""

import pytest
import torch
from integrations import tiny_models as tiny
from integrations.adapter.model_pairs import counting_replays, generated
from tiers import slow

import terrazzo as tz
from terrazzo.integrations.torch import Experts
from terrazzo.targets.cpu.host import host_target

SPARSE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "intermediate_size": 128}


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_a_model_of_floats_warns_and_is_exact(tmp_path, caplog):
    folder = tiny.save_model(tmp_path)
    assert tiny.logit_error(tz.load_model(folder, precision="int8"), tz.load_model(folder)) == 0
    assert sum("'int8' is ignored" in message for message in caplog.messages) == 1


@slow
def test_a_loaded_model_rounds_in_its_layers_and_in_its_graph(tmp_path):
    if not any(atom.name in ("vpmaddwd", "vpdpbusd", "sdot") for atom in host_target().atoms):
        pytest.skip("this CPU has no byte products")
    folder = tiny.save_model(tmp_path, "qwen3_moe", **SPARSE)
    exact, rounded = (
        tz.load_model(folder, "mxfp4", precision=each, head_scheme="mxfp4") for each in ("exact", "int8")
    )
    x, ids = torch.randn(3, 192), torch.tensor([[0, 1]] * 3)
    assert torch.equal(rounded.lm_head(x), exact.lm_head(x))
    calls = {
        "model.layers.0.self_attn.q_proj": (x,),
        "model.layers.0.mlp.experts": (x, ids, torch.rand(3, 2)),
    }
    for path, arguments in calls.items():
        assert 1e-4 < distance(*(each.get_submodule(path)(*arguments) for each in (rounded, exact))) < 3e-2

    with counting_replays() as replay:
        answer = generated(rounded, tiny.TOKENS, 3)
    decoded, prompts = answer.logits[-1], answer.sequences[:, :-1]
    assert replay.called and 1e-4 < distance(decoded, exact(prompts).logits[:, -1]) < 5e-2


@slow
def test_experts_keep_their_precision_when_they_are_compiled():
    torch.manual_seed(0)
    w1, w2 = (tz.quantize(torch.randn(2, *shape), "mxfp4") for shape in ((256, 192), (192, 128)))
    arguments = torch.randn(3, 192), torch.rand(3, 2), torch.tensor([[0, 1]] * 3)
    expected = tz.ops.moe(arguments[0], w1.packed(), w2.packed(), *arguments[1:], precision="int8")
    layer = Experts(w1, w2, precision="int8")
    assert torch.equal(layer(*arguments), expected)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(*arguments), expected)
