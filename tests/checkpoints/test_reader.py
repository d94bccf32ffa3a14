import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from tiers import slow

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weights import Weight

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
CODES = np.random.default_rng(0).normal(size=(192, 131)).astype(ml_dtypes.float8_e4m3fn)
SCALE = np.array([[1, 32], [0.25, 5]], np.float32)
TENSORS = {"up.weight": CODES, "up.weight_scale_inv": SCALE, "norm.weight": np.ones(7, ml_dtypes.bfloat16)}


def write(folder: Path, tensors=TENSORS, settings=FP8, *, sharded=False) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if sharded:
        weight_map = {name: f"shard{number}.safetensors" for number, name in enumerate(tensors)}
        for name, shard in weight_map.items():
            save_file({name: tensors[name]}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder


def read_weight(source):
    return Weight(((Checkpoint(source).values["up.weight"],),)).read()


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("scale_type", [np.float32, ml_dtypes.bfloat16])
def test_block_size_comes_from_the_config(tmp_path, sharded, scale_type):
    tensors = TENSORS | {"up.weight_scale_inv": SCALE.astype(scale_type)}
    weight = read_weight(write(tmp_path / "modèle à moi [1]", tensors, sharded=sharded))
    expected = CODES.astype(np.float32) * np.kron(SCALE, np.ones((128, 128), np.float32))[:192, :131]
    np.testing.assert_array_equal(weight.dequantize(), expected)


@pytest.mark.parametrize("seed", range(8))
def test_any_share_of_any_blocks_has_the_same_values(tmp_path, seed):
    rng = np.random.default_rng(seed)
    block = [int(rng.integers(1, 200)), int(rng.choice([16, 24, 50, 96, 128, 256]))]
    down, across = (np.arange(size) // step for size, step in zip(CODES.shape, block, strict=True))
    scale = rng.uniform(0.1, 10, (down[-1] + 1, across[-1] + 1)).astype(np.float32)
    write(tmp_path, TENSORS | {"up.weight_scale_inv": scale}, FP8 | {"weight_block_size": block})
    rows, columns = range(rng.integers(90), rng.integers(100, 193)), range(16 * rng.integers(8), 131)
    weight = Weight(((Checkpoint(tmp_path).values["up.weight"],),)).read(([rows], [columns]))

    height, width = weight.scheme.block
    spread = weight.scale.repeat(height, 0).repeat(width, 1)[: len(rows), : len(columns)]
    np.testing.assert_array_equal(spread, scale[down[rows]][:, across[columns]])
    np.testing.assert_array_equal(weight.data, CODES[rows][:, columns])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows(tmp_path, encoding):
    settings = FP8 | {"note": "é", "weight_block_size": [128.0, 128.0]}
    text = json.dumps({"quantization_config": settings}, indent=2, ensure_ascii=False)
    (write(tmp_path) / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert read_weight(tmp_path).scheme == "fp8-block128"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"up.weight_scale_inv": None},
            "up.weight is quantised, but its scale up.weight_scale_inv is missing",
        ),
        ({"up.weight_scale_inv": SCALE[:1]}, r"up.weight_scale_inv has shape \[1, 2\].*needs \[2, 2\]"),
        ({"up.weight_scale_inv": SCALE.astype(np.int32)}, "up.weight_scale_inv has type I32"),
        ({"up.weight_scale_inv": SCALE * np.inf}, "up.weight_scale_inv holds NaN or infinity"),
        ({"up.weight": None}, "up.weight_scale_inv is a scale, but its weight is missing"),
        ({"up.weight": CODES.astype(np.float32)}, "up.weight_scale_inv is a scale, but its weight is F32"),
        ({"up.weight": CODES[0]}, "up.weight has shape .* only matrices"),
    ],
)
def test_inconsistent_tensors_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"model.safetensors: {message}"):
        read_weight(write(tmp_path, TENSORS | changes))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (FP8 | {"quant_method": "hqq"}, "config.json: quant_method is 'hqq'"),
        ({"load_in_8bit": True}, "config.json: quant_method is None"),
        (FP8 | {"weight_block_size": [0, 128]}, r"config.json: weight_block_size is \[0, 128\]"),
        (FP8 | {"weight_block_size": "128"}, "config.json: weight_block_size is '128'"),
        (FP8 | {"weight_block_size": None}, r"up.weight_scale_inv has shape \[2, 2\]"),
        (FP8 | {"quant_method": ["fp8"]}, r"config.json: quant_method is \['fp8'\]"),
        (FP8 | {"fmt": "e5m2"}, "config.json: fmt is 'e5m2'"),
        ("fp8", "config.json: quantization_config should be an object"),
        (None, "up.weight is FP8, but config.json has no quantization_config"),
    ],
)
def test_unsupported_settings_are_named(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint(write(tmp_path, settings=settings))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], ": up.weight is cut short"),
        ("model.safetensors", lambda content: content[:20], " is truncated"),
        ("model.safetensors", lambda content: b"", " is truncated"),
        ("model.safetensors", lambda content: content.replace(b"shape", b"shapo"), " is damaged"),
        ("model.safetensors", lambda content: content.replace(b"[192,", b"[193,"), " is damaged"),
        ("config.json", lambda content: content[:-3], " is not valid JSON"),
        ("config.json", lambda content: b"[" * 100_000, " is not valid JSON"),
        ("config.json", lambda content: b"[]", " should hold a JSON object"),
    ],
)
def test_damaged_files_are_named(tmp_path, file, damage, message):
    path = write(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=file + message):
        Checkpoint(tmp_path)


def test_shards_must_agree_with_the_index(tmp_path):
    write(tmp_path, sharded=True)
    (tmp_path / "shard1.safetensors").replace(tmp_path / "shard2.safetensors")
    with pytest.raises(FileNotFoundError, match=r"shard1.safetensors is missing.*up.weight_scale_inv"):
        Checkpoint(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    for shard, message in [("shard0.safetensors", "has no tensor a"), ("../b.safetensors", "beside it")]:
        index.write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises(ValueError, match=message):
            Checkpoint(tmp_path)


def test_an_older_single_file_does_not_hide_shards(tmp_path):
    write(write(tmp_path), sharded=True)
    assert Checkpoint(tmp_path).weights_file.name == "model.safetensors"
    write(tmp_path, {"up.weight": CODES.astype(np.float32), "norm.weight": TENSORS["norm.weight"]})
    with pytest.raises(ValueError, match=r"two checkpoints.* differ in up\.weight;"):
        Checkpoint(tmp_path)
    (tmp_path / "shard0.safetensors").unlink()
    assert Checkpoint(tmp_path).tensors["up.weight"].dtype == "F32"


def test_what_is_not_a_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        Checkpoint(str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        Checkpoint(tmp_path)
    (write(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are never read"):
        Checkpoint(tmp_path)
    with pytest.raises(NotADirectoryError, match="give the folder"):
        Checkpoint(tmp_path / "config.json")


def test_gguf_is_named(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(ValueError, match="GGUF weights, which are not supported"):
            Checkpoint(path)
    assert Checkpoint(write(tmp_path)).is_quantized


def test_needs_no_torch():
    code = "import sys, terrazzo.checkpoints.quantizing; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def group(targets, **weights):
    return {"targets": targets, "weights": {"type": "float", "num_bits": 8, **weights}}


def blocks(targets, height=128):
    return group(targets, strategy="block", block_structure=[height, 128])


def write_groups(folder, module, *groups):
    settings = {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}
    return write(folder, {f"{module}.weight": CODES, f"{module}.weight_scale": SCALE}, settings)


@pytest.mark.parametrize(
    "groups",
    [
        [group(["Linear"], strategy="channel"), blocks(["re:.*mlp\\.experts\\..*gate_proj"])],
        [group(["re:.*"], strategy="channel"), blocks(["layers.0.mlp.experts"])],
        [group(["re:.*attn.*"], strategy="tensor"), blocks(["MixtralExperts"]), blocks(["lm_head"])],
        [blocks(["Linear"], 96), blocks(["re:.*moe.experts"])],
    ],
)
def test_a_group_is_found_under_whatever_name_it_targets(tmp_path, groups):
    module = "layers.0.block_sparse_moe.experts.0.w1"
    value = Checkpoint(write_groups(tmp_path, module, *groups)).values[f"{module}.weight"]
    expected = CODES.astype(np.float32) * np.kron(SCALE, np.ones((128, 128), np.float32))[:192, :131]
    np.testing.assert_array_equal(Weight(((value,),)).read().dequantize(), expected)


def test_a_group_is_never_guessed(tmp_path):
    """192 rows make two blocks of 96, and two of 128."""
    with pytest.raises(ValueError, match=r"experts\.0\.w1\.weight fits several"):
        Checkpoint(write_groups(tmp_path, "experts.0.w1", blocks(["Linear"], 96), blocks(["mlp.experts"])))
    with pytest.raises(ValueError, match="none of the config_groups"):
        Checkpoint(write_groups(tmp_path, "experts.0.w1", blocks(["a"], 32), blocks(["b"], 16)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 100_000}, "num_hidden_layers is 100,000; the limit is 1,000"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"n_layer": 1001}, "n_layer is 1,001"),
        ({"num_labels": 10**8}, "num_labels is 100,000,000"),
        ({"text_config": {"n_routed_experts": 10**7}}, "text_config.n_routed_experts is 10,000,000"),
        ({"vision_config": {"depths": [2, 10**6]}}, "vision_config.depths is 1,000,000"),
        ({"notes": json.loads("[" * 40 + "]" * 40)}, "notes nests more than 32 deep"),
        ({"notes": "x" * (16 << 20)}, "bytes; the limit is 16,777,216"),
        ({"notes": [0] * 4_000_002}, "values; the limit is 4,000,000"),
    ],
)
def test_limits_of_a_config(tmp_path, config, message):
    (write(tmp_path) / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        Checkpoint(tmp_path)


def write_empty_tensors(file, names):
    entries = ",".join(f'"{name}":{{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}' for name in names)
    header = f"{{{entries}}}".encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header)


def test_limits_of_tensors_and_shards(tmp_path):
    write_empty_tensors(write(tmp_path) / "model.safetensors", range(250_001))
    with pytest.raises(ValueError, match=r"model\.safetensors has 250,001 tensors; the limit is 250,000"):
        Checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weight_map = {n: f"{n}.safetensors" for n in range(10_001)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match="has 10,001 shards"):
        Checkpoint(tmp_path)


@slow
def test_the_largest_models_are_within_the_limits(tmp_path):
    """As many tensors as Kimi-K2 has in NVFP4: 60 layers of 384 experts, with four for each matrix."""
    weight_map = {}
    for layer in range(60):
        prefix, shard = f"language_model.model.layers.{layer}.mlp.experts", f"model-{layer}.safetensors"
        names = [
            f"{prefix}.{expert}.gate_proj.weight_{part:012}" for expert in range(384) for part in range(12)
        ]
        write_empty_tensors(tmp_path / shard, names)
        weight_map |= dict.fromkeys(names, shard)
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 61, "n_routed_experts": 384}))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))
    assert len(Checkpoint(tmp_path).values) == 276_480
