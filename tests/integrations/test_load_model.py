import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from tiers import slow

from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint
from terrazzo.ops import QuantizedTensor, quantize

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


@pytest.mark.parametrize("is_tied", [True, False])
def test_head_scheme_quantises_only_the_output_matrix(tmp_path, is_tied):
    folder = tiny.save_model(tmp_path / "source", tie_word_embeddings=is_tied)
    model, expected = load_model(folder, head_scheme=SCHEME), tiny.reference_model(folder)
    head = expected.lm_head.weight.detach()
    expected.lm_head.weight = torch.nn.Parameter(
        quantize(head.bfloat16(), SCHEME).dequantize().to(head.dtype)
    )
    model.tie_weights()
    model.load_state_dict(model.state_dict())
    assert model.lm_head.weight.scheme == SCHEME and model.model.embed_tokens.weight.dtype == torch.bfloat16
    assert tiny.logit_error(model, expected.requires_grad_(False)) < 1e-4
    with pytest.raises(ValueError, match="head_scheme"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_head_that_terrazzo_does_not_multiply_by_takes_no_scheme(tmp_path):
    with pytest.raises(ValueError, match=r"head_scheme is .* MambaForCausalLM stays in floats"):
        load_model(tiny.save_model(tmp_path, "mamba"), head_scheme=SCHEME)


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


def test_generation_settings_in_the_config_of_an_older_checkpoint(editable):
    (editable / "generation_config.json").unlink()
    config = tiny.stored_config(editable) | {"repetition_penalty": 1.5}
    del config["eos_token_id"]  # Llama's default is 2.
    (editable / "config.json").write_text(json.dumps(config))
    settings = load_model(editable).generation_config
    assert (settings.repetition_penalty, settings.eos_token_id) == (1.5, 2)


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
        ({"hidden_act": "unheard_of"}, "config.json describes no valid model.* hidden_act is 'unheard_of'"),
        ({"rope_parameters": {"rope_type": "odd"}}, r"config.json.* rope_parameters\.rope_type is 'odd'"),
        ({"attention_bias": False}, "self_attn.k_proj.bias has no place"),
        ({"num_hidden_layers": 0}, "model.layers.0.* has no place"),
        ({"model_type": "bert"}, "bert is an encoder"),
        ({"model_type": "distilbert"}, "distilbert is an encoder"),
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
    assert load_model(editable).config._attn_implementation == "sdpa"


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


def test_the_ordinary_path_warns_of_nothing(source, fp8, caplog):
    load_model(fp8), load_model(source), load_model(source, SCHEME)
    assert not caplog.records


def test_unused_tensors_are_skipped_and_named_once(editable, fp8, caplog):
    stored, matrix = tiny.stored_tensors(editable), torch.ones(3, 5)
    layer = {name.replace(".1.", ".2."): each for name, each in stored.items() if ".layers.1." in name}
    extras = ["model.layers.2.eh_proj.weight", "model.mm_projector.0.weight", "mtp\x1b[2J.fc.weight"]
    tiny.edit_tensors(editable, layer | dict.fromkeys(extras, matrix))
    load_model(editable)
    assert tiny.logit_error(load_model(editable), tiny.reference_model(fp8)) < 1e-4
    (message,) = caplog.messages
    assert all(part in message for part in ("model.layers.2", "model.mm_projector", "mtp\\x1b[2J"))

    tiny.edit_config(editable, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"model\.layers\.1\..* has no place"):
        load_model(editable)


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.norm.bias",
        "model.embed_tokens.weight_scale",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
    ],
)
def test_a_tensor_that_the_model_may_need_is_not_skipped(source, tmp_path, name):
    tiny.edit_tensors(shutil.copytree(source, tmp_path / "copy"), {name: torch.ones(192)})
    with pytest.raises(ValueError, match=f"{name} has no place"):
        load_model(tmp_path / "copy")


def test_a_module_that_the_config_turns_off_is_not_skipped(tmp_path):
    tiny.edit_config(tiny.save_model(tmp_path, "opt", ffn_dim=8), _remove_final_layer_norm=True)
    with pytest.raises(ValueError, match=r"decoder\.final_layer_norm.* has no place"):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.embed_tokens.weight"])
def test_overflow_in_a_cast_is_named(editable, name):
    tensor = tiny.stored_tensors(editable)[name].clone()
    tensor.view(-1)[-1] = -1e5
    tiny.edit_tensors(editable, {name: tensor})
    with pytest.raises(ValueError, match=rf"{name} holds -9.98e\+04, which overflows torch.float16"):
        load_model(editable, dtype=torch.float16)
    assert torch.equal(load_model(editable, dtype=torch.bfloat16).get_parameter(name), tensor)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9; it should be from 1 to .* 3"),
        ("granitemoe", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("gpt_oss", {"num_experts_per_tok": 4}, "num_experts_per_tok is 4"),
        ("deepseek_v3", {"n_group": 3}, "n_group is 3; it should divide the 4 experts"),
        ("deepseek_v3", {"topk_group": 3}, "topk_group is 3"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3; it should divide the 4 query heads"),
    ],
)
def test_counts_that_cannot_run_are_named(tmp_path, model_type, changes, message):
    tiny.edit_config(published.save_aligned(tmp_path, model_type), **changes)
    with pytest.raises(ValueError, match=f"config.json: {message}"):
        load_model(tmp_path)


def test_a_config_cannot_ask_for_more_than_the_limits(tmp_path):
    tiny.edit_config(tiny.save_model(tmp_path / "a", "gpt_bigcode"), n_positions=10**6)
    with pytest.raises(ValueError, match=r"wpe\.weight has shape"):
        load_model(tmp_path / "a")
    tiny.edit_config(tiny.save_model(tmp_path / "b", "gptj", rotary_dim=16), n_positions=10**8)
    with pytest.raises(ValueError, match=r"bytes of buffers, most of all for .*embed_positions; the limit"):
        load_model(tmp_path / "b")
    tiny.edit_config(
        tiny.save_model(tmp_path / "c"), num_hidden_layers=1000, attention_bias=True, mlp_bias=True
    )
    with pytest.raises(ValueError, match="parameters, for 21 stored tensors"):
        load_model(tmp_path / "c")


@pytest.mark.parametrize(
    ("model_type", "settings", "scheme", "message"),
    [
        (
            "gpt2",
            {"num_hidden_layers": 3},
            None,
            "left to PyTorch, in torch.float32, since Conv1D is neither",
        ),
        (
            "mixtral",
            {"hidden_act": "relu", "num_local_experts": 2},
            None,
            "MixtralExperts has the activation ReLU",
        ),
        (
            "llama",
            {"num_hidden_layers": 3},
            "mxfp4",
            "down_proj.weight: left in floats, since the groups of mxfp4",
        ),
    ],
)
def test_slow_paths_are_named(tmp_path, caplog, model_type, settings, scheme, message):
    load_model(tiny.save_model(tmp_path, model_type, **settings), scheme)
    assert sum(message in each for each in caplog.messages) == 1


def test_narrow_groups_of_scales_are_named(tmp_path, caplog):
    published.to_fp8(tiny.save_model(tmp_path), [100, 100])
    load_model(tmp_path)
    assert "scales are repeated for every 4 weights" in caplog.text


@slow
def test_a_name_that_transformers_has_moved_is_reported():
    code = "import transformers.core_model_loading as m, terrazzo; del m.Transpose; terrazzo.load_model"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "has moved something that Terrazzo uses (cannot import name 'Transpose'" in result.stderr
