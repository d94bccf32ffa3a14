import shutil

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.quantizers import HfQuantizer, auto

from terrazzo.integrations.transformers import disable, enable, load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.ops import QuantizedTensor

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def enabled():
    enable()
    yield
    disable()


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("modèle à moi"), tie_word_embeddings=True)
    published.to_fp8(folder, [128, 128])
    return folder


@pytest.fixture
def editable(fp8, tmp_path):
    return shutil.copytree(fp8, tmp_path / "copy")


def test_runs_and_saves_as_load_model_does(fp8, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(fp8, dtype=torch.float32, device_map="auto")
    assert model.get_submodule(UP.removesuffix(".weight")).weight.is_packed
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert tiny.logit_error(model, load_model(fp8)) == 0
    assert tiny.logit_error(model, tiny.reference_model(fp8)) < 1e-4
    model.save_pretrained(tmp_path)
    assert tiny.logit_error(load_model(tmp_path), model) == 0


def test_an_attention_that_the_caller_chose_is_kept(fp8, caplog):
    model = AutoModelForCausalLM.from_pretrained(fp8, dtype=torch.float32, attn_implementation="sdpa")
    assert model.config._attn_implementation == "sdpa"
    assert tiny.logit_error(model, tiny.reference_model(fp8)) < 1e-4
    assert "runs layer by layer, which is slower: attention is 'sdpa'" in caplog.text


def test_fast_precision_is_for_the_quantised_layers_and_warns_of_no_others(fp8, tmp_path, caplog):
    model = load_model(fp8, precision="fast")
    assert tiny.logit_error(model, tiny.reference_model(fp8)) < 2e-2
    assert "bfloat16 weights" not in caplog.text and "only floats" not in caplog.text
    load_model(tiny.save_model(tmp_path), precision="fast")
    assert "'fast' is ignored: it needs FP8 weights, and the model has only floats" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("granitemoe", "fp8-block128"), ("mixtral", "int8-row"), ("gpt_oss", "mxfp4")]
)
def test_takes_each_method(tmp_path, model_type, scheme):
    quantize_checkpoint(published.save_aligned(tmp_path / "source", model_type), tmp_path / scheme, scheme)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / scheme)
    assert model.dtype == torch.bfloat16
    assert [module.w1.scheme for module in model.modules() if hasattr(module, "w1")] == [scheme]
    expected = load_model(tmp_path / scheme, dtype=torch.bfloat16)
    assert str(model) == str(expected)
    states = [{name: t.float() for name, t in each.state_dict().items()} for each in (model, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_configs_saved_on_windows(editable):
    (editable / "generation_config.json").write_text('{\n"eos_token_id": 5\n}')
    for file in editable.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert AutoModelForCausalLM.from_pretrained(editable).generation_config.eos_token_id == 5


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: tiny.edit_tensors(folder, {f"{UP}_scale_inv": None}),
            f"safetensors: {UP} is quantised",
        ),
        (lambda folder: tiny.edit_config(folder, quantization_config={"quant_method": "fp9"}), "json.*'fp9'"),
        (lambda folder: tiny.edit_config(folder, num_labels=10**8), "num_labels is 100,000,000; the limit"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
    ],
)
def test_damage_is_named(editable, damage, message):
    damage(editable)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(editable)


def test_pickled_weights_are_not_read(editable):
    (editable / "model.safetensors").rename(editable / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are never read"):
        AutoModelForCausalLM.from_pretrained(editable)


def test_what_it_cannot_do_is_refused(fp8, tmp_path):
    with pytest.raises(ValueError, match="device_map is"):
        AutoModelForCausalLM.from_pretrained(fp8, device_map="meta")
    with pytest.raises(ValueError, match="load_model with a scheme"):
        AutoModelForCausalLM.from_pretrained(
            tiny.save_model(tmp_path), quantization_config=FineGrainedFP8Config()
        )


def test_disabling_restores_transformers(tmp_path):
    published.to_fp8(published.save_aligned(tmp_path), [128, 128])
    enable(precision="fast")
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.precision == "fast"
    disable()
    weight = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].mlp.up_proj.weight
    assert not isinstance(weight, QuantizedTensor)


@pytest.mark.parametrize(
    ("owner", "name"), [(auto, "AUTO_QUANTIZER_MAPPING"), (HfQuantizer, "postprocess_model")]
)
def test_a_hook_that_has_moved_is_named(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"has no .*{name}"):
        enable()


def test_what_is_left_to_transformers_is_named(fp8, tmp_path, caplog):
    AutoModelForCausalLM.from_pretrained(fp8)
    assert not caplog.records
    AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path))
    assert f"leaves {tmp_path} to transformers and PyTorch, since it is not quantised" in caplog.text
