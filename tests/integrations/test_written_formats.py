"""What we write, each format's own reader opens."""

import json
from functools import cache

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from integrations.published import slow_case
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, Mxfp4Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from terrazzo.formats import SCHEMES
from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint

IN_FP8 = ("fp8-block128", "fp8-group128", "mxfp8")
COMPRESSED = [scheme for scheme in SCHEMES if scheme not in IN_FP8]
WORST_ERRORS = {"int8-row": 0.02, "int4-group128": 0.12, "int4-group32": 0.1, "mxfp4": 0.14, "nvfp4": 0.11}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return cache(lambda name: published.save_aligned(tmp_path_factory.mktemp(name), name))


def stock_reading(folder, **options):
    model, problems = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, use_kernels=False, **options
    )
    assert not any(problems.values()), problems
    return model


def tolerance(scheme):
    """The library rounds FP4's values to bf16."""
    return 2**-7 if "fp4" in scheme else 0


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", "int8-row"), ("qwen3_moe", "fp8-block128"), ("gpt_oss", "mxfp4")]
    + [slow_case("llama", scheme) for scheme in SCHEMES if scheme != "int8-row"]
    # transformers passes over the global scales of experts.
    + [slow_case("qwen3_moe", scheme) for scheme in SCHEMES if scheme not in ("fp8-block128", "nvfp4")]
    + [slow_case("mixtral", "fp8-block128")],
)
def test_transformers_reads_the_same_weights(sources, tmp_path, model_type, scheme):
    report = quantize_checkpoint(sources(model_type), tmp_path, scheme)
    assert 0 < max(report.errors.values()) < WORST_ERRORS.get(scheme, 0.03)
    kind = {"compressed-tensors": CompressedTensorsConfig, "mxfp4": Mxfp4Config}.get(report.format)
    stock = stock_reading(tmp_path, **({"quantization_config": kind(dequantize=True)} if kind else {}))
    for model in load_model(tmp_path), load_model(sources(model_type), scheme):
        count = published.assert_same_matrices(model, stock, tolerance(scheme))
        assert count == {"llama": 7, "gpt_oss": 2}.get(model_type, 6)


@pytest.mark.parametrize("has_old_names", [False, True])
def test_transformers_keeps_stacked_experts_in_fp8(sources, tmp_path, monkeypatch, has_old_names):
    """As it does on a GPU. When it dequantises, it passes over the scales of Granite's experts."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    quantize_checkpoint(sources("granitemoe"), tmp_path, "fp8-block128")
    if has_old_names:
        tensors, moe = tiny.stored_tensors(tmp_path), "model.layers.0.block_sparse_moe"
        for new, old in (("gate_up_proj", "input_linear"), ("down_proj", "output_linear")):
            codes = f"{moe}.experts.{new}"
            tiny.edit_tensors(tmp_path, {codes: None, f"{moe}.{old}.weight": tensors[codes]})
    stock = stock_reading(tmp_path)
    stock.save_pretrained(tmp_path / "saved by transformers")
    theirs = stock.model.layers[0].block_sparse_moe.experts
    for folder in (tmp_path, tmp_path / "saved by transformers"):
        ours = load_model(folder).model.layers[0].block_sparse_moe.experts
        for weight, name in ((ours.w1, "gate_up_proj"), (ours.w2, "down_proj")):
            assert torch.equal(weight.data.float(), getattr(theirs, name).float())
            assert torch.equal(weight.scale, getattr(theirs, f"{name}_scale_inv"))


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [slow_case("qwen3_moe", "nvfp4")] + [slow_case("granitemoe", scheme) for scheme in COMPRESSED],
)
def test_the_library_reads_experts_that_transformers_cannot(sources, tmp_path, model_type, scheme):
    from compressed_tensors import BaseCompressor, QuantizationConfig

    quantize_checkpoint(sources(model_type), tmp_path, scheme)
    config = QuantizationConfig.model_validate(tiny.stored_config(tmp_path)["quantization_config"])
    library, tensors = BaseCompressor.get_value_from_registry(config.format), tiny.stored_tensors(tmp_path)

    def decompressed(parts):
        if parts["weight_scale"].ndim > 1 + (scheme != "fp8-tensor"):
            shape = parts.pop("weight_shape", torch.zeros(3))[1:]
            members = ({name: part[n] for name, part in parts.items()} for n in range(3))
            return torch.stack([decompressed(each | {"weight_shape": shape}) for each in members])
        return library.decompress(parts, config.config_groups["group_0"])["weight"].float()

    for prefix in [name.removesuffix("weight_scale") for name in tensors if name.endswith("weight_scale")]:
        names = [name for name in tensors if name.startswith(prefix)]
        tensors[f"{prefix}weight"] = decompressed({n.removeprefix(prefix): tensors.pop(n) for n in names})
    stock = published.stock_model(tmp_path, tensors)
    assert published.assert_same_matrices(load_model(tmp_path), stock, tolerance(scheme)) == 6


def test_groups_narrow_until_they_divide_the_rows(tmp_path):
    source, output = tiny.save_model(tmp_path / "source", num_hidden_layers=1), tmp_path / "int4"
    report = quantize_checkpoint(source, output, "int4-group128")
    assert report.misfits == ["model.layers.0.mlp.down_proj.weight"]
    assert '"group_size": 64' in json.dumps(tiny.stored_config(output))
    model = load_model(output)
    assert model.model.layers[0].mlp.up_proj.weight.scheme == "int4-group128"
    stock = stock_reading(output, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert published.assert_same_matrices(model, stock) == 6
