"""Single layers in the formats of other quantisers. Nothing here compiles a kernel."""

import json

import numpy as np
import pytest
from checkpoints.random_layers import AWQ, E2M1, FORMATS, GPTQ, MX, modelopt, quark, spread, words
from safetensors.numpy import save_file

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.checkpoints.weights import Weight

SHAPE = 136, 256


def write(folder, name, settings=(), changes=(), shape=SHAPE):
    """Write the layer `up`, and return its tensors and its values."""
    tensors, values = FORMATS[name].layer(np.random.default_rng(0), shape)
    tensors |= dict(changes)
    tensors = {f"up.{key}": each.copy(order="C") for key, each in tensors.items() if each is not None}
    save_file(tensors, folder / "model.safetensors")
    config = {"quantization_config": FORMATS[name].settings | dict(settings)}
    (folder / "config.json").write_text(json.dumps(config))
    return tensors, values


def weight_in(folder):
    return Weight(((Checkpoint(folder).values["up.weight"],),))


def values_of(matrix):
    codes, block = matrix.data, matrix.scheme.block
    if matrix.scheme.codes_per_byte == 2:
        codes = np.stack([codes % 16, codes // 16], -1).reshape(matrix.shape)
        codes = E2M1[codes] if matrix.scheme.element.is_float else (codes.astype(int) + 8) % 16 - 8
    values = codes.astype(np.float32) * spread(matrix.scale, matrix.shape, block)
    if matrix.offset is not None:
        values += spread(matrix.offset, matrix.shape, block)
    return values if matrix.tensor_scale is None else values * matrix.tensor_scale


@pytest.mark.parametrize("name", FORMATS)
def test_values_shards_and_the_way_back(tmp_path, name):
    tensors, values = write(tmp_path, name)
    matrix = (weight := weight_in(tmp_path)).read()
    assert (weight.order is not None) == name.endswith("reordered")
    values = values if weight.order is None else values[:, weight.order]
    np.testing.assert_array_equal(values_of(matrix), values)
    assert matrix.nbytes <= 1.35 * sum(each.nbytes for each in tensors.values())

    rows = [range(3, 21), range(125, 135)]
    kept = values[np.r_[3:21, 125:135]]
    np.testing.assert_array_equal(values_of(weight.read((rows, None))), kept)
    if weight.order is None:
        np.testing.assert_array_equal(values_of(weight.read((rows, [range(128, 256)]))), kept[:, 128:])
    else:
        with pytest.raises(ValueError, match="g_idx reorders the columns, so they cannot be split"):
            weight.read((None, [range(128)]))

    stored = weight.stored(matrix)
    assert stored.keys() == tensors.keys() - {"up.input_scale"}
    for key, array in stored.items():
        expected = tensors[key]
        assert (array.dtype, array.shape, array.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )


@pytest.mark.parametrize("place", ["file", "config", "nested"])
def test_older_configs_of_modelopt(tmp_path, place):
    _, values = write(tmp_path, "modelopt-nvfp4")
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    whole = {"producer": {"name": "modelopt"}, "quantization": settings}
    own = {"file": None, "config": settings, "nested": whole | {"quant_method": "modelopt"}}[place]
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": own}))
    if place == "file":
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(whole))
    np.testing.assert_array_equal(values_of(weight_in(tmp_path).read()), values)
    assert all(Checkpoint(tmp_path).kv_scales)


def test_a_layer_of_quark_has_the_format_that_fits_it(tmp_path):
    others = [FORMATS[each].settings["global_quant_config"] for each in ("quark-channel", "quark-mxfp4")]
    _, values = write(tmp_path, "quark-block", {"layer_quant_config": dict(zip("ab", others, strict=True))})
    np.testing.assert_array_equal(values_of(weight_in(tmp_path).read()), values)
    alike = quark("fp8_e4m3", "per_block", block_size=[60, 128])["global_quant_config"]
    write(tmp_path, "quark-block", {"layer_quant_config": {"a": alike}})
    with pytest.raises(ValueError, match="fit 2 of the formats"):
        Checkpoint(tmp_path)


def test_a_zero_point_of_0_wraps_in_the_first_format_of_gptq(tmp_path, caplog):
    tensors, _ = write(tmp_path, "gptq-asymmetric", changes={"qzeros": words(np.full((8, 136), 15), 4)})
    np.testing.assert_array_equal(weight_in(tmp_path).read().offset, 8 * np.float32(tensors["up.scales"].T))
    assert "has zero points of 0" in caplog.text


def test_gptq_may_lack_g_idx_and_list_its_float_layers(tmp_path):
    dynamic = {"-:.*attn.*": {}, "+:.*mlp.*": {"bits": 4}}
    _, values = write(tmp_path, "gptq", {"dynamic": dynamic}, {"g_idx": None})
    np.testing.assert_array_equal(values_of(weight_in(tmp_path).read()), values)


def quark_layer(**layer):
    return quark("fp4", "per_group", **MX) | {"layer_quant_config": {"*": layer}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (modelopt("W4A16_AWQ"), "quant_algo is 'w4a16_awq'"),
        (modelopt("NVFP4_SVD"), "quant_algo is 'nvfp4_svd'"),
        (modelopt("NVFP4", group_size=32), "group_size is 32"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale is not"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W8A16"}}),
            "quant_algo is 'w8a16'",
        ),
        (modelopt("MIXED_PRECISION", quantized_layers=[]), "quantized_layers should be an object"),
        (quark("uint4", "per_group"), "dtype is 'uint4'"),
        (quark("fp8_e5m2", "per_tensor"), "dtype is 'fp8_e5m2'"),
        (quark("fp8_e4m3", "per_channel", ch_axis=1), "ch_axis is 1"),
        (quark("fp4", "per_group", **MX | {"scale_format": "e4m3"}), "scale_format is 'e4m3'"),
        (quark_layer(weight=[{}, {}]), "a weight that is quantised in several stages"),
        (quark_layer(bias={"dtype": "int8"}), "a quantised bias"),
        (quark_layer() | {"algo_config": [{"name": "rotation"}]}, "algo_config is 'rotation'"),
        (
            quark_layer() | {"export": {"weight_format": "fake_quantized"}},
            "weight_format is 'fake_quantized'",
        ),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point is False"),
        (AWQ | {"pack_method": "order"}, "pack_method is 'order'"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is not"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"dynamic": {"up": {"bits": 8}}}, "dynamic gives 'up' its own bits"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(ValueError, match=f"config.json: {message}"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "changes", "message"),
    [
        (
            "modelopt-fp8",
            {},
            {"pre_quant_scale": np.ones(256, np.float32)},
            "pre_quant_scale scales a layer's",
        ),
        ("modelopt-fp8", {"quant_algo": "NVFP4"}, {}, "weight has type F8_E4M3, which no format"),
        ("modelopt-fp8", {}, {"weight_scale_2": np.ones(1, np.float32)}, "weight_scale_2 has no use"),
        ("modelopt-channel", {"quant_algo": "FP8"}, {}, r"weight_scale has shape \[136\]"),
        ("modelopt-nvfp4", {}, {"weight_scale_2": None}, "weight is quantised, but up.weight_scale_2 is"),
        ("modelopt-nvfp4", {}, {"weight_scale_2": np.zeros(1, np.float32)}, "weight_scale_2 is 0.0"),
        ("quark-mxfp4", {}, {"weight": np.zeros((2, 8, 16), np.uint8)}, "weight .* supported for matrices"),
        ("awq", {"group_size": 64}, {}, r"scales has shape \[8, 136\]"),
        ("awq", GPTQ, {}, "scales has shape"),
        ("gptq", {}, {"qzeros": None}, "qweight is quantised, but up.qzeros is missing"),
        ("gptq", {}, {"qweight": np.zeros(4, np.int32)}, "qweight .* should be a matrix"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "qzeros has zero points other than 8"),
        ("gptq-reordered", {"desc_act": False}, {}, "g_idx reorders the columns, but config.json has no"),
        ("gptq-reordered", {}, {"g_idx": np.arange(256) % 7}, "g_idx should put 32 columns in each group"),
        ("gptq-reordered", {}, {"g_idx": np.arange(128) % 4}, r"g_idx has shape \[128\]"),
        ("gptq-reordered", {}, {"g_idx": np.zeros(256, np.float32)}, "g_idx should be a list of integers"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(tmp_path, name, settings, changes, message):
    write(tmp_path, name, settings, changes)
    with pytest.raises(ValueError, match=f"model.safetensors: up.{message}"):
        weight_in(tmp_path).read()
