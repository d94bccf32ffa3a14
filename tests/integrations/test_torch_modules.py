import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.integrations.torch import Experts, QuantizedLinear, RMSNorm
from terrazzo.integrations.torch.parts import empty_parts, unpacked_parts

FP8 = "fp8-block128"


def random_weights(*shape, scheme=FP8):
    """With offsets or a tensor scale, where the scheme may have them."""
    scheme = SCHEMES[scheme]
    data, scale, extra = unpacked_parts(empty_parts(shape, scheme, "cpu", scheme.extra is not None))
    data = (torch.randn(data.shape).abs() * 20 if data.dtype is torch.uint8 else torch.randn(data.shape)).to(
        data
    )
    named = {} if extra is None else {scheme.extra: torch.rand(extra.shape)}
    return tz.QuantizedTensor(data, (torch.rand(scale.shape) / 8).to(scale), scheme, **named)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.router = RMSNorm(140), QuantizedLinear(random_weights(4, 140), torch.randn(4))
        self.norm.weight.normal_()
        self.experts = Experts(random_weights(4, 48, 140), random_weights(4, 140, 24))

    def forward(self, x):
        x = self.norm(x)
        return self.experts(x, *torch.topk(self.router(x), 2))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_same_state(module, other):
    ours, theirs = module.state_dict(), other.state_dict()
    assert list(ours) == list(theirs)
    for key in ours:
        assert ours[key].dtype == theirs[key].dtype
        assert torch.equal(ours[key].view(torch.uint8), theirs[key].view(torch.uint8)), key


def test_the_modules_compute_what_torch_does():
    block, x = Block(), torch.randn(5, 140)
    normed = nn.functional.rms_norm(x, (140,), block.norm.weight, 1e-6)
    factors, ids = torch.topk(normed @ block.router.weight.dequantize().T + block.router.bias, 2)
    gate, up = torch.einsum("td,tkid->tki", normed, block.experts.w1.dequantize()[ids]).chunk(2, -1)
    down = block.experts.w2.dequantize()[ids]
    expected = torch.einsum("tki,tkdi,tk->td", nn.functional.silu(gate) * up, down, factors)
    torch.testing.assert_close(block(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scheme", [FP8, "int4-group128", "mxfp8", "nvfp4"])
def test_state_dicts_go_through_safetensors(scheme):
    weights = random_weights(20, 160, scheme=scheme)
    layer, other = (
        QuantizedLinear(weights),
        QuantizedLinear.from_float(nn.Linear(160, 20, False, "meta"), scheme),
    )
    state = (
        safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
        if scheme != "mxfp8"
        else layer.state_dict()
    )
    assert torch.equal(state["weight"].view(torch.uint8), weights.data.view(torch.uint8))
    other.load_state_dict(state)
    for tensor in state.values():
        tensor.view(torch.uint8).zero_()
    assert other.weight.is_packed
    assert_same_state(other, QuantizedLinear(weights))


def test_copies_compute_the_same():
    block, other, x, file = Block(), Block(), torch.randn(5, 140), io.BytesIO()
    torch.save(block.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    on_meta = copy.deepcopy(copy.deepcopy(block).to("meta"))
    assert on_meta(x.to("meta")).shape == x.shape and all(
        each.is_meta for each in on_meta.state_dict().values()
    )
    assigned = copy.deepcopy(on_meta)
    assigned.load_state_dict(block.state_dict(), assign=True)
    on_meta.to_empty(device="cpu").load_state_dict(block.state_dict())
    for each in (other, copy.deepcopy(block), on_meta, assigned):
        assert_same_state(each, block)
        assert torch.equal(each(x), block(x))


def test_a_change_of_dtype_passes_over_stored_weights():
    experts = Experts(random_weights(4, 48, 140), torch.randn(4, 140, 24).bfloat16(), torch.randn(4, 48))
    w1, w2 = experts.w1, experts.w2.clone()
    for change in (
        nn.Module.half,
        lambda module: module.type(torch.half),
        lambda module: module.to("cpu", torch.half),
    ):
        change(experts)
        assert experts.w1 is w1 and experts.bias1.dtype == torch.half
        torch.testing.assert_close(experts.w2, w2, atol=0, rtol=0)
    assert experts.to("meta", torch.float32).w2.is_meta and experts.w2.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "can only be loaded together"),
        ({"weight": None, "weight_scale_inv": None}, 'Missing key.*"weight", "weight_scale_inv"'),
        ({"weight": torch.zeros(20, 140)}, "weight: the dtype of data is float32"),
        ({"weight": torch.zeros(20, 130).to(torch.float8_e4m3fn)}, r"weight: it has shape \[20, 130\]"),
        ({"weight_scale_inv": torch.ones(20, 2)}, "weight: scale has shape"),
        ({"weight_scale_inv": 1.0}, "should be tensors"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(changes, message):
    layer = QuantizedLinear(random_weights(20, 140))
    before, state = layer.weight, layer.state_dict() | changes
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert layer.weight is before


def test_compiled_and_exported_modules():
    torch.compiler.reset()
    block, other, x = Block(), Block(), torch.randn(5, 140)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), block(x))
    assert torch.equal(torch.export.export(block, (x,)).module()(x), block(x))
    block.load_state_dict(other.state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), other(x))
