"""Operators that a user declares: the fast path, the checks that a replay keeps, and PyTorch's tracing."""

import gc
import inspect
import weakref

import numpy as np
import pytest
import torch

import terrazzo as tz
import terrazzo.integrations.torch

bodies = []
FACTOR = 2.0


@tz.kernel
def axpy_kernel(a: float, x: tz.Tensor, y: tz.Tensor, out: tz.Tensor) -> None:
    row = tz.program_id(0)
    for column in range(x.shape[1]):
        out[row, column] = a * x[row, column] + y[row, column]


@tz.operator(name="userlib::axpy")
def axpy(x: tz.Operand, y: tz.Operand, a: float = 1.0) -> tz.Operand:
    bodies.append("axpy")
    if isinstance(a, bool):
        raise TypeError("a is a bool")
    y.check(*x.check(..., "N").shape)
    out, rows = x.empty(x.shape), x.flatten()
    axpy_kernel[rows.shape[0]](a, rows, y.flatten(), out.flatten())
    return out


@tz.operator(name="userlib::accumulate", mutates="total")
def accumulate(total: tz.Operand, x: tz.Operand) -> None:
    bodies.append("accumulate")
    rows = total.check(*x.shape).flatten()
    axpy_kernel[rows.shape[0]](1.0, x.flatten(), rows, rows)


@tz.operator(name="userlib::gated")
def gated(x: tz.Operand, w: tz.QuantizedOperand, *, scheme: str) -> tuple[tz.QuantizedOperand, tz.Operand]:
    bodies.append("gated")
    total = axpy(tz.ops.linear(x, w), x, FACTOR)
    return tz.quantize(total, scheme), total


@pytest.fixture(autouse=True)
def _no_earlier_calls():
    for function in (axpy, accumulate, gated):
        tz.host.operator.declarations[function].replays.clear()
    # The first call with a new kind of argument only learns its type.
    for x in (np.ones((1, 1), np.float32), torch.ones(1, 1)):
        axpy(x, x)
    torch.compiler.reset()
    bodies.clear()


def weights():
    return tz.QuantizedTensor(torch.randn(8, 8).to(torch.float8_e4m3fn), torch.rand(8, 1), "fp8-row")


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_call_like_an_earlier_one_skips_the_body(convert):
    x = convert(torch.randn(2, 3, 5))
    np.testing.assert_array_equal(axpy(x, x, 2.0), 3 * x)  # recorded with one tensor as both arguments
    for _ in range(3):
        x, y = convert(torch.randn(2, 3, 5)), convert(torch.randn(2, 3, 5))
        result = axpy(y=y, x=x, a=2.0)
        assert type(result) is type(x)
        np.testing.assert_array_equal(result, 2 * x + y)
    assert bodies == ["axpy"] and list(inspect.signature(axpy).parameters) == ["x", "y", "a"]


def test_a_replay_tells_apart_all_that_the_body_can():
    x, zeros = torch.ones(2, 2), -torch.zeros(2, 2)
    assert [axpy(x, zeros, a).signbit().all().item() for a in (0.0, -0.0, 0.0)] == [False, True, False]
    assert torch.equal(axpy(x, x, 1), 2 * x)
    with pytest.raises(TypeError, match="a is a bool"):
        axpy(x, x, True)
    watched = torch.ones(2, 2, requires_grad=True)
    with torch.no_grad():
        axpy(watched, x)
    with pytest.raises(ValueError, match="x requires a gradient"):
        axpy(watched, x)
    with pytest.raises(TypeError, match="y is a list; it should be a PyTorch"):
        axpy(x, [1.0])
    with pytest.raises(ValueError, match=r"y has shape \(2, 1\); it should be \[2, 2\]"):
        axpy(x, x[:, :1])


def test_a_replay_belongs_to_its_target():
    x = torch.randn(2, 3)
    axpy(x, x)
    with tz.simulate("gfx942"):
        assert torch.equal(axpy(x, x), 2 * x) and torch.equal(axpy(-x, x), 0 * x)
    assert bodies == ["axpy"] * 2


def test_a_body_that_copies_or_reads_values_always_runs():
    @tz.operator
    def scaled_by_first(x: tz.Operand) -> tz.Operand:
        return axpy(x, x, float(x.tensor[0, 0]))

    assert [scaled_by_first(torch.full((1, 1), each)).item() for each in (1.0, 2.0, 3.0)] == [2, 6, 12]
    for _ in range(2):
        x = torch.randn(3, 2, 4).transpose(0, 1)
        assert torch.equal(axpy(x, x), 2 * x)


def test_operators_compose_and_see_a_rebound_global(monkeypatch):
    gated(torch.ones(2, 8), weights(), scheme="int8-row")
    for factor, runs in (2.0, 0), (3.0, 1), (3.0, 0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        bodies.clear()
        x, w = torch.randn(2, 8), weights()
        codes, total = gated(x, w, scheme="int8-row")
        torch.testing.assert_close(total, factor * x @ w.dequantize().T + x)
        assert torch.equal(codes.data, tz.quantize(total, "int8-row").data) and bodies.count("gated") == runs


def test_a_replay_sees_a_global_of_an_inner_operator(monkeypatch):
    @tz.operator
    def outer(x: tz.Operand, w: tz.QuantizedOperand) -> tz.Operand:
        return gated(x, w, scheme="int8-row")[1]

    x, w = torch.ones(2, 8), weights()
    before = outer(x, w), outer(x, w)
    monkeypatch.setitem(globals(), "FACTOR", 0.0)
    assert torch.equal(outer(x, w), x) and not torch.equal(before[1], x)


def test_a_replay_keeps_no_tensor_alive():
    x = torch.ones(2, 2)
    references = [weakref.ref(each) for each in (x, axpy(x, x))]
    accumulate(torch.ones(2, 2), x)
    del x
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_replay_runs_on_a_stream_and_in_a_graph():
    x = torch.ones(2, 2)
    axpy(x, x)
    with tz.Stream() as stream:
        queued = axpy(x, x)
    stream.synchronize()
    with tz.Graph().record() as graph:
        recorded = axpy(x, x)
    x.fill_(3)
    graph.replay()
    assert (queued.tolist(), recorded.tolist(), bodies) == ([[2, 2]] * 2, [[6, 6]] * 2, ["axpy"])


def test_a_replay_still_refuses_aliasing():
    memory = torch.ones(16)
    for total, x in [(0, 8), (11, 8), (5, 8), (8, 8), (12, 8), (4, 8)]:
        arguments, before = (memory[total : total + 4], memory[x : x + 4]), memory._version
        if abs(total - x) < 4:
            with pytest.raises(ValueError, match="total shares memory with x"):
                accumulate(*arguments)
        else:
            accumulate(*arguments)
            assert memory._version > before and bodies == ["accumulate"] * (total == 0)
        bodies.clear()
    assert memory.tolist() == [2] * 8 + [1] * 4 + [2] * 4


def test_interleaved_arguments_replay_only_at_the_distance_that_was_checked():
    for _ in range(2):
        memory = torch.ones(4, 4)
        accumulate(memory[:, :2], memory[:, 2:])
        assert memory.tolist() == [[2, 2, 1, 1]] * 4
    assert bodies == ["accumulate"]
    with pytest.raises(ValueError, match="shares memory"):
        accumulate(memory[:, :2], memory[:, 1:3])


def test_a_replay_still_refuses_a_read_only_array():
    total, x = np.ones((2, 2, 2), np.float32)
    accumulate(total, x)
    total.flags.writeable = False
    with pytest.raises(ValueError, match="is read-only"):
        accumulate(total, x)


def test_a_write_that_would_go_wrong_is_an_error():
    @tz.operator
    def undeclared(total: tz.Operand, x: tz.Operand) -> None:
        accumulate(total, x)

    with pytest.raises(TypeError, match="undeclared writes to total"):
        undeclared(torch.ones(2, 2), torch.ones(2, 2))
    with pytest.raises(ValueError, match="the write was lost"):
        accumulate(torch.ones(3, 2, 4).transpose(0, 1), torch.ones(2, 3, 4))


def test_bad_declarations():
    def bare(x) -> None: ...
    def plain(x: tz.Operand) -> None: ...

    with pytest.raises(TypeError, match="x of bare has no annotation"):
        tz.operator(bare)
    with pytest.raises(ValueError, match="plain has no parameter out"):
        tz.operator(mutates="out")(plain)
    with pytest.raises(ValueError, match="should be like 'mylib::plain'"):
        tz.operator(name="plain")(plain)


def test_the_schema_comes_from_the_annotations():
    schemas = [str(getattr(torch.ops.userlib, name).default._schema) for name in ("axpy", "accumulate")]
    assert schemas == [
        "userlib::axpy(Tensor x, Tensor y, float a=1.) -> Tensor",
        "userlib::accumulate(Tensor(a0!) total, Tensor x) -> ()",
    ]
    torch.library.opcheck(torch.ops.userlib.accumulate.default, (torch.ones(2, 2), torch.ones(2, 2)))


def test_one_compiled_graph_serves_any_number_of_rows():
    w = weights()

    def block(x, running):
        codes, total = gated(axpy(x, x.sin(), 0.5), w, scheme="int8-row")
        accumulate(running, total)
        return codes.data, codes.scale

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in (3, "default"), (5, "fail_on_recompile"):
        x, ours, theirs = torch.randn(rows, 8), torch.ones(rows, 8), torch.ones(rows, 8)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close((compiled(x, ours), ours), (block(x, theirs), theirs), rtol=0, atol=0)


def test_a_compiled_function_can_take_a_quantized_tensor_apart():
    w = weights()
    compiled = torch.compile(lambda x: axpy(x, w.scale) + w.data.float(), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(8, 1)), 1 + w.scale + w.data.float())


def test_export_leaves_the_rows_unbounded():
    class Block(torch.nn.Module):
        def forward(self, x):
            weights, ids = tz.ops.moe_route(axpy(x, x), 2)
            return tz.ops.moe_sort(weights, ids, 8)[3], tz.ops.rms_norm(x)

    program = torch.export.export(Block(), (torch.randn(3, 8),), dynamic_shapes=[{0: torch.export.Dim("T")}])
    targets = {str(node.target) for node in program.graph.nodes}
    assert targets >= {"userlib.axpy.default", "terrazzo.moe_sort.default", "terrazzo.rms_norm.default"}


def test_the_autograd_hook_takes_calls_that_need_a_gradient():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x.detach())

        @staticmethod
        def backward(ctx, grad):
            return double(grad)

    @tz.operator(autograd=lambda x: Double.apply(x))
    def double(x: tz.Operand) -> tz.Operand:
        return axpy(x, x)

    x = torch.randn(2, 2, requires_grad=True)
    for function in (double, torch.compile(lambda x: double(x), backend="aot_eager", fullgraph=True)):
        assert torch.equal(torch.autograd.grad(function(x), x, x)[0], 2 * x)
