"""Models whose own code reads the weight of a layer that Terrazzo replaces."""

import copy

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from integrations.published import slow_case

from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.ops import QuantizedTensor

SCHEME = "fp8-block128"
SPARSE = published.MODELS["deepseek_v3"] | {"index_topk": 16, "index_n_heads": 16, "index_head_dim": 32}
TOKENS = torch.randint(3, tiny.VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))


def save_sparse(folder, model_type="deepseek_v32"):
    return tiny.save_model(folder, model_type, **published.ALIGNED | SPARSE, initializer_range=0.08)


@pytest.mark.parametrize("model_type", ["deepseek_v32", slow_case("glm_moe_dsa")])
def test_the_indexer_picks_the_same_tokens(tmp_path, model_type):
    """It casts its input to the dtype of `weights_proj`, which checkpoints store in bf16."""
    values = published.to_fp8(save_sparse(tmp_path, model_type), [128, 128], only="mlp")
    model, stock = load_model(tmp_path), published.stock_model(tmp_path, values)
    assert model.model.layers[0].self_attn.indexer.weights_proj.weight.dtype == torch.float32
    assert tiny.logit_error(model, stock, TOKENS) < 1e-4


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_dtype_that_is_read_follows_the_activations(tmp_path, is_quantized):
    published.to_fp8(save_sparse(tmp_path), [128, 128], only="indexer" if is_quantized else "mlp")
    model = load_model(tmp_path, dtype=torch.bfloat16)
    for dtype in (torch.float16, torch.float32):
        model = copy.deepcopy(model.to(dtype))
        model.load_state_dict(model.state_dict())
        weight = model.model.layers[0].self_attn.indexer.weights_proj.weight
        assert (weight.dtype, isinstance(weight, QuantizedTensor)) == (dtype, is_quantized)


def test_a_router_that_is_declared_in_float32_stays_so(tmp_path):
    settings = {"num_experts": 4, "moe_topk": 2, "head_dim": 48}
    model = load_model(tiny.save_model(tmp_path, "hunyuan_v1_moe", **settings), dtype=torch.bfloat16)
    assert model.model.layers[0].mlp.gate.wg.weight.dtype == torch.float32


def test_weights_that_are_multiplied_directly_are_floats(tmp_path, caplog):
    """BLOOM slices two of its matrices, but only if it is `slow_but_exact`."""
    source = tiny.save_model(tmp_path / "source", "bloom", pretraining_tp=2)
    dense, fp8 = "transformer.h.0.self_attention.dense.weight", tmp_path / "fp8"
    assert dense in quantize_checkpoint(source, fp8, SCHEME).errors
    for folder in (source, fp8):
        tiny.edit_config(folder, slow_but_exact=True)
    assert tiny.logit_error(load_model(fp8), tiny.reference_model(fp8)) < 1e-4
    assert "expanded to torch.float32, since the model's code reads the weight's values" in caplog.text
    assert dense not in quantize_checkpoint(source, fp8, SCHEME, force=True).errors
