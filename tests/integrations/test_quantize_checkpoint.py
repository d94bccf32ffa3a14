import pytest
import torch
from integrations import tiny_models as tiny
from transformers import AutoModelForCausalLM

from terrazzo.checkpoints import writer
from terrazzo.integrations.transformers import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint

SCHEME = "fp8-block128"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_writes_the_standard_format(tmp_path, stored):
    source = tiny.save_model(tmp_path / "source", stored=stored, tie_word_embeddings=True)
    report = quantize_checkpoint(source, tmp_path / "fp8", SCHEME)
    original, written = tiny.stored_tensors(source), tiny.stored_tensors(tmp_path / "fp8")
    dequantized = tiny.dequantized_tensors(tmp_path / "fp8")

    for name, weight in original.items():
        if name.endswith("proj.weight"):
            blocks = [row.split(128, dim=1) for row in weight.float().split(128)]
            scale = torch.tensor([[block.abs().max() / 448 for block in row] for row in blocks])
            assert written[name].dtype == torch.float8_e4m3fn
            torch.testing.assert_close(written[f"{name}_scale_inv"], scale, rtol=1e-6, atol=0)
            error = float((dequantized[name] - weight).norm() / weight.float().norm())
            assert report.errors[name] == pytest.approx(error, rel=1e-3)
            assert error < 0.03
        else:
            torch.testing.assert_close(written[name], weight, rtol=0, atol=0)
    assert report.output_bytes == sum(tensor.nbytes for tensor in written.values())

    config = tiny.stored_config(tmp_path / "fp8")
    settings = config.pop("quantization_config")
    assert config == tiny.stored_config(source)
    floats = {name.removesuffix(".weight") for name in original if "proj" not in name}
    assert settings == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": sorted({*floats, "lm_head"}),
    }


@pytest.mark.parametrize("tied", [False, True])
def test_stock_transformers_reads_exact_weights_from_shards(tmp_path, monkeypatch, tied):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "tie_word_embeddings": tied}
    source = tiny.save_model(tmp_path / "source", shard_size="500KB", **sizes)
    monkeypatch.setattr(writer, "SHARD_BYTES", 400_000)
    output = tmp_path / "fp8"
    quantize_checkpoint(source, output, SCHEME)
    assert len(list(output.glob("model-*-of-*.safetensors"))) > 1
    assert len({file.stat().st_mode for file in output.iterdir()}) == 1

    stock = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32).state_dict()
    for name, expected in tiny.dequantized_tensors(output).items():
        assert torch.equal(stock[name], expected), name
    assert tiny.logit_error(load_model(output), tiny.reference_model(output)) < 1e-4


def test_companion_files_are_copied_as_plain_utf8(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    tiny.save_tokenizer(source, chat_template="é")
    (source / "LICENSE").write_text("terms")
    expected = {file.name: file.read_bytes() for file in source.iterdir()}
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        (source / name).write_bytes(b"\xef\xbb\xbf" + expected[name])
    (source / "pytorch_model.bin").touch()

    quantize_checkpoint(source, tmp_path / "fp8", SCHEME)
    written = {file.name: file.read_bytes() for file in (tmp_path / "fp8").iterdir()}
    assert written.keys() == expected.keys()
    assert {name for name in written if written[name] != expected[name]} == {
        "config.json",
        "model.safetensors",
    }


@pytest.mark.parametrize(("model_type", "message"), [("gpt2", "belongs to a Conv1D"), ("mamba", "recurrent")])
def test_other_kinds_of_matrix_are_refused(tmp_path, model_type, message):
    source = tiny.save_model(tmp_path / "source", model_type, hidden_size=32, intermediate_size=32)
    with pytest.raises(ValueError, match=message):
        quantize_checkpoint(source, tmp_path / "fp8", SCHEME)
    with pytest.raises(ValueError, match=message):
        load_model(source, SCHEME)


def test_weight_that_is_not_finite_leaves_no_output(tmp_path):
    source = tiny.save_model(tmp_path / "source")
    weight = tiny.stored_tensors(source)[UP].clone()
    weight[200, 150] = torch.inf
    tiny.edit_tensors(source, {UP: weight})
    with pytest.raises(ValueError, match=f"{UP} holds NaN or infinity"):
        quantize_checkpoint(source, tmp_path / "fp8", SCHEME)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.norm.weight", torch.nan),
        ("model.embed_tokens.weight", -torch.inf),
        ("lm_head.weight", torch.inf),
        ("vision_tower.fc.bias", torch.inf),
        ("vision_tower.mask", torch.nan),
    ],
)
def test_copied_tensor_that_is_not_finite_is_named(tmp_path, name, value):
    source = tiny.save_model(tmp_path / "source")
    tensor = tiny.stored_tensors(source).get(name, torch.ones(5)).clone()
    tensor.view(-1)[-1] = value
    tiny.edit_tensors(source, {name: tensor})
    with pytest.raises(ValueError, match=f"{name} holds NaN"):
        quantize_checkpoint(source, tmp_path / "fp8", SCHEME)
    assert list(tmp_path.iterdir()) == [source]


def test_masks_and_bounds_may_be_infinite(tmp_path):
    source = tiny.save_model(tmp_path / "source", "gpt_neox")
    names = ("gpt_neox.layers.0.attention.masked_bias", "audio_tower.fc.input_min")
    tiny.edit_tensors(source, dict.fromkeys(names, torch.tensor(-torch.inf)))
    quantize_checkpoint(source, tmp_path / "fp8", SCHEME)
    assert [tiny.stored_tensors(tmp_path / "fp8")[name] for name in names] == [-torch.inf] * 2
