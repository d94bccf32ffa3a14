import inspect
from functools import partial

import pytest
import torch
from tiers import RUNS_SLOW, slow
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import terrazzo as tz
from terrazzo import ops
from terrazzo.integrations.torch.operators import OPERATORS, traced
from terrazzo.integrations.torch.parts import unpacked_parts

NAMES = [name for name in ops.__all__ if name.islower()]
FP8 = torch.float8_e4m3fn
floats, integers = torch.randn, partial(torch.tensor, dtype=torch.int32)


def below(limit, *shape):
    return torch.randint(limit, shape, dtype=torch.int32)


def halves(*shape):
    return floats(*shape).bfloat16()


def weights(*shape, scheme="fp8-block128"):
    """Made of parts, since each form of quantiser would have to be compiled."""
    scheme = tz.formats.get_scheme(scheme)
    return tz.QuantizedTensor(floats(shape).to(FP8), torch.rand(scheme.scale_shape(shape)), scheme)


def v4_rows(*leading):
    codes = floats(*leading, 512).to(FP8)
    codes.view(torch.uint8)[..., 448:] = 126
    return ops.PackedRows(codes, halves(*leading, 64))


def indexed(tokens, *keys):
    return {"keys": halves(*keys, 32), "key_scale": torch.rand(keys), "weights": floats(tokens, 4)}


def one_sequence(tokens):
    return {"slots": integers([1]), "query_indptr": integers([0, tokens]), "lengths": integers([99])}


# The arguments of each operator, for a number of tokens.
CASES = {
    "linear": lambda t: {"x": floats(2, t, 140), "w": weights(20, 140).packed(), "bias": floats(20)},
    "batched_linear": lambda t: {"x": floats(2, t, 140), "w": weights(2, 20, 140)},
    "grouped_linear": lambda t: {
        "x": floats(t, 140),
        "w": weights(2, 20, 140),
        "group_sizes": integers([1, 2]),
    },
    "quantize": lambda t: {"weight": floats(t, 48), "scheme": "nvfp4"},
    "rms_norm": lambda t: {"x": floats(t, 140), "weight": floats(140), "residual": floats(t, 140)},
    "silu_mul": lambda t: {"gate": floats(t, 140), "up": floats(t, 140), "out_dtype": "bfloat16"},
    "rope": lambda t: {
        "x": floats(t, 2, 8),
        "cos": floats(9, 4),
        "sin": floats(9, 4),
        "positions": below(9, t),
    },
    "attention": lambda t: {"q": floats(1, t, 2, 8), "k": floats(1, 9, 2, 8), "v": floats(1, 9, 2, 6)},
    "varlen_attention": lambda t: {
        "q": floats(t, 4, 32),
        **{name: floats(2, 16, 2, 32) for name in "kv"},
        "query_indptr": integers([0, t]),
        "lengths": integers([30]),
        "page_table": integers([[1, 0]]),
        "window": 5,
    },
    "store_kv": lambda t: {"pool": floats(2, 16, 8), "rows": floats(t, 8), "slots": torch.arange(t)},
    "append_kv": lambda t: {
        "k_cache": floats(1, 9, 2, 8),
        "v_cache": floats(1, 9, 2, 6),
        "k": floats(1, t, 2, 8),
        "v": floats(1, t, 2, 6),
        "starts": integers([1]),
    },
    "short_conv": lambda t: {
        "x": floats(t, 3, 8),
        "weight": floats(24, 4),
        "state": floats(2, 4, 24),
        **one_sequence(t),
    },
    "gated_delta_rule": lambda t: {
        **{name: floats(t, 2, 32) for name in "qk"},
        "v": floats(t, 4, 8),
        **{name: floats(t, 2, 2) for name in "ab"},
        **{name: floats(4) for name in ("a_log", "dt_bias")},
        "state": floats(2, 4, 32, 8),
        **one_sequence(t),
    },
    "gather_scale": lambda t: {"x": floats(9, 140), "indices": below(9, t), "scores": floats(t)},
    "scatter_add": lambda t: {"out": floats(9, 140), "x": floats(t, 140), "indices": below(9, t)},
    "moe": lambda t: {
        "x": floats(t, 140),
        "w1": weights(4, 48, 140).packed(),
        "w2": weights(4, 140, 24).packed(),
        "topk_weights": floats(t, 2),
        "topk_ids": below(4, t, 2),
    },
    "sample": lambda t: {"logits": floats(t, 9), "uniforms": torch.rand(t), "top_k": below(4, t)},
    "penalize": lambda t: {"logits": floats(t, 9), "tokens": below(9, t, 1), "counts": below(3, t, 1)},
    "moe_route": lambda t: {"logits": floats(t, 8), "k": 2, "bias": floats(8)},
    "moe_sort": lambda t: {
        "topk_weights": floats(t, 2),
        "topk_ids": below(4, t, 2),
        "experts": 4,
        "block_size": 1,
    },
    "sparse_mla": lambda t: {
        "q": halves(t, 2, 512),
        "kv": halves(9, 512),
        "indices": below(9, t, 4),
        "sink": floats(2),
        "return_lse": True,
    },
    "paged_mla": lambda t: {
        "q": halves(t, 2, 512),
        "kv": halves(9, 512),
        "indices": below(9, 2 * t),
        "indptr": torch.arange(0, 2 * t + 1, 2, dtype=torch.int32),
        "kv_scale": 0.5,
        "out": floats(t, 2, 512),
    },
    "indexer_logits": lambda t: {"q": halves(t, 4, 32), **indexed(t, 9)},
    "paged_indexer_logits": lambda t: {
        "q": halves(t, 1, 4, 32),
        **indexed(t, 9, 4),
        "block_table": below(9, t, 2),
        "context_lens": below(6, t) + 1,
        "out": floats(t, 10),
    },
    "top_k_indices": lambda t: {"logits": floats(t, 9), "k": 4, "values": floats(t, 4)},
}
OTHER_FORMS = [
    (
        "linear",
        lambda t: {"x": weights(t, 140, scheme="fp8-row"), "w": floats(20, 140), "out_dtype": tz.float32},
    ),
    ("quantize", lambda t: {"weight": floats(t, 48), "scheme": "fp8-row", "scale": torch.rand(t, 1).half()}),
    (
        "rms_norm",
        lambda t: {"x": floats(t, 48), "residual": halves(t, 48), "scheme": tz.formats.SCHEMES["mxfp4"]},
    ),
    (
        "silu_mul",
        lambda t: {
            "gate": floats(t, 48),
            "up": floats(t, 48),
            "scheme": "fp8-row",
            "max_amax": torch.ones(1),
            "code_dtype": torch.float8_e4m3fnuz,
        },
    ),
    (
        "moe",
        lambda t: CASES["moe"](t) | {"activation": "situv2", "softcaps": (2.0, 3.0), "bias2": floats(4, 140)},
    ),
    (
        "sparse_mla",
        lambda t: {"q": halves(t, 2, 48), "kv": halves(9, 48), "indices": below(9, t, 4), "value_width": 32},
    ),
    (
        "sparse_mla",
        lambda t: {
            "q": v4_rows(t, 2),
            "kv": v4_rows(9),
            "indices": below(9, t, 4),
            "extra": (v4_rows(5), below(5, t, 3), None),
            "q_scale": torch.rand(1),
        },
    ),
]
RUN = [*CASES.items(), *OTHER_FORMS] if RUNS_SLOW else [*CASES.items(), *OTHER_FORMS[1:4]]


def arguments(make, tokens=3):
    torch.manual_seed(tokens)
    return make(tokens)


def plain(values):
    parts = tree_map(
        lambda each: unpacked_parts(each) if isinstance(each, tz.QuantizedTensor) else each, values
    )
    return [each for each in tree_leaves(parts) if torch.is_tensor(each)]


def assert_identical(actual, expected):
    for ours, theirs in zip(plain(actual), plain(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))


def opcheck(name, given):
    """On the arguments that the operator gets, with FP8 as bytes, which opcheck can compare."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.extend([(function, args)] * (function.namespace == "terrazzo"))
            return function(*args, **kwargs or {})

    with Recorder():
        traced(name, **given)
    ((operator, args),) = calls
    args = [each.view(torch.uint8) if torch.is_tensor(each) and each.dtype is FP8 else each for each in args]
    assert set(torch.library.opcheck(operator, tuple(args)).values()) == {"SUCCESS"}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", NAMES)
def test_an_operator_has_the_arguments_of_its_function(name):
    parameters, operator = inspect.signature(getattr(ops, name)).parameters, OPERATORS[name]
    renamed = {"out_dtype": "out", "return_values": "values"}
    ours = [each if each in parameters else renamed.get(each, each) for each in operator.kinds]
    options = [*ops.quantization.operator.Options.__annotations__]
    theirs = [each for given in parameters for each in (options if given == "options" else [given])]
    assert ours == [each for each in theirs if each in ours or each != "out"] and name in CASES
    assert all(
        parameters[key].default == value for key, value in operator.defaults.items() if key in parameters
    )


@pytest.mark.parametrize(("name", "make"), RUN)
def test_opcheck(name, make):
    opcheck(name, arguments(make))


@pytest.mark.parametrize(("name", "make"), RUN)
def test_one_graph_serves_any_number_of_tokens(name, make):
    function = getattr(ops, name)
    compiled = torch.compile(
        lambda given: function(**given), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for tokens, stance in (7, "default"), (6, "fail_on_recompile"):
        ours, theirs = arguments(make, tokens), arguments(make, tokens)
        with torch.compiler.set_stance(stance):
            assert_identical((compiled(ours), ours), (function(**theirs), theirs))


@pytest.mark.parametrize("name", sorted({*NAMES} - {"linear", "quantize"}))
def test_no_gradient_is_silently_dropped(name):
    for key, value in arguments(CASES[name]).items():
        if torch.is_tensor(value) and value.is_floating_point():
            given = arguments(CASES[name]) | {key: value.requires_grad_()}
            with pytest.raises(ValueError, match=f"{key} requires a gradient"):
                getattr(ops, name)(**given)
            if key not in ("out", "values"):
                with pytest.raises(ValueError, match=f"{key} requires a gradient"):
                    traced(name, **given)


def test_no_gradient_is_silently_dropped_under_compile():
    x, w = floats(3, 48, requires_grad=True), weights(20, 48)
    for function in (ops.rms_norm, lambda x: ops.linear(tz.quantize(x, "nvfp4"), w)):
        with pytest.raises(Exception, match="requires a gradient"):
            torch.compile(lambda x: function(x) + 1, backend="aot_eager")(x)  # noqa: B023


@pytest.mark.parametrize("is_quantized", [True, False])
def test_the_gradients_of_linear(is_quantized):
    given = arguments(CASES["linear"]) | ({} if is_quantized else {"w": floats(20, 140)})
    leaves = [each.requires_grad_() for each in given.values() if torch.is_tensor(each)]
    opcheck("linear", given)
    compiled = torch.compile(
        lambda given: ops.linear(**given), backend="aot_eager", fullgraph=True, dynamic=True
    )
    grad = floats(2, 3, 20)
    assert_identical(*(torch.autograd.grad(y, leaves, grad) for y in (compiled(given), ops.linear(**given))))


def test_operators_take_the_tensors_of_a_checkpoint():
    x, w = floats(2, 3, 140), weights(20, 140)
    y = torch.ops.terrazzo.linear(x, w.data, w_scale=w.scale, w_scheme="fp8-block128")
    torch.testing.assert_close(y, x @ w.dequantize().T, atol=1e-4, rtol=1e-5)
    for wrong, message in [
        ({"w_scale": w.scale}, "both its scale and its scheme"),
        ({"w_scale": w.scale, "w_scheme": "fp8-row"}, "scale has shape"),
        ({"w_scale": w.scale, "w_scheme": "fp8-block128", "w_packing": "tight"}, "describes no packing"),
        (
            {"w_scale": w.scale.clone().requires_grad_(), "w_scheme": "fp8-block128"},
            "w_scale requires a gradient",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            torch.ops.terrazzo.linear(x, w.data, **wrong)


@slow
def test_inductor():
    w1, w2, cache = weights(48, 140).packed(), weights(140, 48).packed(), torch.zeros(9, 140)

    def block(x, rows, cache):
        h = ops.linear(ops.rms_norm(x.detach() * 2, scheme="fp8-group128"), w1, out_dtype=torch.float32)
        y = ops.linear(ops.linear(x, w1).sin() + ops.silu_mul(h, h), w2)
        ops.scatter_add(cache, y.detach() + 1, rows)
        return y

    compiled, other = torch.compile(block, fullgraph=True, dynamic=True), cache.clone()
    for tokens in (3, 6):
        x, rows = floats(tokens, 140, requires_grad=True), below(9, tokens)
        results = [
            (y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x, rows, cache), block(x, rows, other))
        ]
        torch.testing.assert_close((results[0], cache), (results[1], other), atol=1e-2, rtol=1e-4)
