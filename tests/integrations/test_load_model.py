import copy
import shutil

import pytest
import torch
from integrations import tiny_models as tiny

from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.ops import QuantizedTensor

SCHEME = "fp8-block128"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "modèle à moi"
    return tiny.save_model(folder, tie_word_embeddings=True, attention_bias=True)


@pytest.fixture(scope="module")
def fp8(source):
    quantize_checkpoint(source, source.with_name("modèle fp8"), SCHEME)
    return source.with_name("modèle fp8")


@pytest.fixture
def editable(fp8, tmp_path):
    return shutil.copytree(fp8, tmp_path / "copy")


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(actual[name].float(), tensor.float()), name


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"mlp_bias": True}),
        ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
        ("gemma3_text", {"head_dim": 24}),  # A scaled embedding.
        ("gpt_neox", {}),  # Tensors that transformers renames.
        ("olmo", {}),  # No parameters besides matrices.
        ("opt", {"ffn_dim": 200}),  # An embedding subclass.
    ],
)
def test_logits_match_dequantised_weights(tmp_path, model_type, settings):
    source = tiny.save_model(tmp_path / "source", model_type, **settings)
    quantize_checkpoint(source, tmp_path / "fp8", SCHEME)
    model = load_model(tmp_path / "fp8")
    assert model.dtype == torch.float32
    assert tiny.logit_error(model, tiny.reference_model(tmp_path / "fp8")) < 1e-4


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mamba"])
def test_float_checkpoint_runs_as_it_is(tmp_path, model_type):
    tiny.save_model(tmp_path, model_type)
    assert tiny.logit_error(load_model(tmp_path), tiny.reference_model(tmp_path)) < 1e-4


def test_scales_for_each_row(source, tmp_path):
    quantize_checkpoint(source, tmp_path, "fp8-group128")
    assert tiny.stored_config(tmp_path)["quantization_config"]["weight_block_size"] == [1, 128]
    assert tiny.logit_error(load_model(tmp_path), tiny.reference_model(tmp_path)) < 1e-4


def test_matrices_stay_as_stored(fp8, monkeypatch):
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    model = load_model(fp8)
    model(tiny.TOKENS)
    assert model.model.layers[0].mlp.up_proj.weight.data.dtype == torch.float8_e4m3fn
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert [p.dtype for p in model.parameters() if p.ndim == 2] == [torch.bfloat16]
    assert not model.training
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_narrow_activations(fp8, dtype, tolerance):
    model = load_model(fp8, dtype=dtype)
    assert model.dtype == model(tiny.TOKENS).logits.dtype == dtype
    assert tiny.logit_error(model, tiny.reference_model(fp8)) < tolerance


def test_quantising_while_loading_saves_the_same_checkpoint(source, fp8, tmp_path):
    model = load_model(source, SCHEME)
    model.save_pretrained(tmp_path)
    assert_same_tensors(tiny.stored_tensors(tmp_path), tiny.stored_tensors(fp8))
    assert (
        tiny.stored_config(tmp_path)["quantization_config"] == tiny.stored_config(fp8)["quantization_config"]
    )
    assert tiny.logit_error(load_model(tmp_path), model) == 0


def test_saving_over_its_own_folder(editable, fp8):
    model = load_model(editable)
    model.save_pretrained(editable)
    assert tiny.logit_error(load_model(editable), model) == 0
    assert_same_tensors(tiny.stored_tensors(editable), tiny.stored_tensors(fp8))


def test_casting_changes_activations_but_no_matrix(fp8):
    model = load_model(fp8)
    matrices = {name: tensor.clone() for name, tensor in model.state_dict().items() if tensor.ndim == 2}
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert model.to(dtype)(tiny.TOKENS).logits.dtype == model.dtype == dtype
        state = model.state_dict()
        assert all(state[name].dtype == tensor.dtype for name, tensor in matrices.items())
        assert_same_tensors({name: state[name] for name in matrices}, matrices)


def test_state_dict_round_trip(fp8):
    model = load_model(fp8)
    other = copy.deepcopy(model)
    state = model.state_dict()
    other.load_state_dict({name: t * 2 if t.dtype.itemsize > 1 else t for name, t in state.items()})
    assert tiny.logit_error(other, model) > 0.1
    other.load_state_dict(state)
    assert tiny.logit_error(other, model) == 0

    for broken in (state | {UP: state[UP].float()}, state | {UP: state[UP][:-1]}, {UP: state[UP]}):
        with pytest.raises(RuntimeError, match=UP):
            other.load_state_dict(broken, strict=False)


@pytest.mark.parametrize("factor", [1, 2])
def test_output_matrix_stored_beside_a_tied_embedding(editable, factor):
    embedding = tiny.stored_tensors(editable)["model.embed_tokens.weight"]
    tiny.edit_tensors(editable, {"lm_head.weight": embedding * factor})
    model = load_model(editable)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
    assert tiny.logit_error(model, tiny.reference_model(editable)) < 1e-4


def test_output_matrix_in_fp8(editable):
    codes = torch.randn(tiny.VOCABULARY, 192).to(torch.float8_e4m3fn)
    scale = torch.tensor([[0.01, 0.2]])
    tiny.edit_tensors(editable, {"lm_head.weight": codes, "lm_head.weight_scale_inv": scale})
    model = load_model(editable)
    assert model.lm_head.weight.scheme == SCHEME
    assert tiny.logit_error(model, tiny.reference_model(editable)) < 1e-4


def test_configs_saved_on_windows(editable, fp8):
    (editable / "generation_config.json").write_text('{\n"eos_token_id": 5\n}')
    for file in editable.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    model = load_model(editable)
    assert model.generation_config.eos_token_id == 5
    assert tiny.logit_error(model, load_model(fp8)) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "model.safetensors has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.safetensors: model.layers.1.* has no place"),
        ({"intermediate_size": 330}, r"model.safetensors: .*gate_proj.weight has shape \[331, 192\]"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
        ({"hidden_size": "wide"}, "config.json is not a valid config"),
        ({"hidden_act": "unheard_of"}, "config.json describes no valid model"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "own code is never run"),
    ],
)
def test_config_that_does_not_fit(editable, changes, message):
    tiny.edit_config(editable, **changes)
    with pytest.raises(ValueError, match=message):
        load_model(editable)


def test_code_named_by_a_config_is_ignored(editable):
    (editable / "custom.py").write_text("raise SystemExit('ran')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    tiny.edit_config(editable, auto_map=auto_map, attn_implementation="custom")
    assert load_model(editable).config._attn_implementation == "terrazzo"


@pytest.mark.parametrize(
    "argument",
    [
        {"dtype": torch.int8},
        {"precision": "quick"},
        {"scheme": "fp7"},
        {"scheme": "int8-row"},
        {"scheme": "mxfp8"},
        {"scheme": "fp8-group128"},
    ],
)
def test_bad_arguments_are_named(fp8, argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        load_model(fp8, **argument)
