"""What has to hold on any GPU. `to_gpu` moves a PyTorch tensor to one, real or mock."""

import contextlib
import io
import runpy
from functools import cache
from pathlib import Path

import pytest
import torch

import terrazzo as tz
from terrazzo.ops.gemm.reference import worst_row_error

EXAMPLES = Path(__file__).parents[2] / "examples"


@cache
def example(name):
    with contextlib.redirect_stdout(io.StringIO()):
        return runpy.run_path(str(EXAMPLES / name))


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


@tz.kernel
def add(a: tz.Tensor, b: tz.Tensor, out: tz.Tensor, gain: float = 1.0):
    places = tz.span(tz.program_id(0) * 256, 256)
    out[places] = a[places] + b[places] * gain


@tz.program
def add_three(a: tz.Tensor, b: tz.Tensor, c: tz.Tensor, out: tz.Tensor):
    partial, grid = tz.workspace(a.shape, a.dtype), tz.cdiv(a.shape[0], 256)
    add[grid](a, b, partial)
    add[grid](partial, c, out)


@tz.kernel
def pick(table: tz.Tensor, out: tz.Tensor, index: int):
    out[0] = table[index]


def check_strided_vectors(to_gpu):
    a, b, out = random(700), random(1400), to_gpu(torch.zeros(700))
    add[3](to_gpu(a), to_gpu(b)[::2], out, -2.0)
    assert torch.equal(out.cpu(), a - 2 * b[::2])


def check_workspace(to_gpu):
    parts, out = random(3, 600), to_gpu(torch.zeros(600))
    add_three(*map(to_gpu, parts), out)
    assert torch.equal(out.cpu(), parts[0] + parts[1] + parts[2])


def check_softmax(to_gpu):
    x, out = random(3, 1000), to_gpu(torch.zeros(3, 1000))
    example("02_softmax.py")["softmax"][3](to_gpu(x), out, block=1024)
    torch.testing.assert_close(out.cpu(), x.softmax(1), rtol=1e-5, atol=0)


def check_matmul(to_gpu):
    a, b = random(70, 100, dtype=torch.bfloat16), random(100, 50, dtype=torch.bfloat16)
    out = to_gpu(torch.zeros(70, 50))
    example("03_matmul.py")["matmul"][2, 1](to_gpu(a), to_gpu(b), out)
    torch.testing.assert_close(out.cpu().double(), a.double() @ b.double(), rtol=0, atol=1e-3)


def check_attention(to_gpu):
    (q, k, v), out = random(3, 2, 100, 48), to_gpu(torch.zeros(2, 100, 48))
    example("04_attention.py")["attention"](*map(to_gpu, (q, k, v)), out)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(out.cpu(), wanted, rtol=0, atol=1e-5)


def check_quantize(to_gpu):
    weight = random(130, 140, dtype=torch.bfloat16)
    ours, cpus = tz.quantize(to_gpu(weight), "fp8-block128"), tz.quantize(weight, "fp8-block128")
    packed = ours.packed()
    assert packed.scale.data_ptr() != ours.scale.data_ptr()
    assert torch.equal(bits(ours.data), bits(cpus.data)) and torch.equal(bits(packed.data), bits(cpus.data))
    assert torch.equal(packed.dequantize().cpu(), cpus.dequantize())


def check_linear(to_gpu, shape=(5, 48, 256), quantizes_x=True, packs=False):
    tokens, rows, depth = shape
    x, w = random(tokens, depth, dtype=torch.bfloat16), tz.quantize(random(rows, depth), "fp8-block128")
    x = tz.quantize(x, "fp8-group128") if quantizes_x else x

    def moved(operand):
        if isinstance(operand, torch.Tensor):
            return to_gpu(operand)
        return tz.QuantizedTensor(to_gpu(operand.data), to_gpu(operand.scale), operand.scheme)

    exact = [(each.dequantize() if hasattr(each, "scheme") else each).double().numpy() for each in (x, w)]
    for _ in range(2):  # the second call skips the checks
        out = tz.ops.linear(moved(x), moved(w).packed() if packs else moved(w), out_dtype=torch.float32)
        assert not out.is_cpu and worst_row_error(out.cpu().numpy(), *exact, None) < 1e-5


def check_scheme(to_gpu, scheme):
    """The GPU quantises as the CPU does, and multiplies by the result."""
    x, weight = random(5, 256, dtype=torch.bfloat16), random(48, 256)
    ours, cpus = tz.quantize(to_gpu(weight), scheme), tz.quantize(weight, scheme)
    assert torch.equal(bits(ours.data), bits(cpus.data)) and torch.equal(bits(ours.scale), bits(cpus.scale))
    out = tz.ops.linear(to_gpu(x), ours, out_dtype=torch.float32).cpu().numpy()
    assert worst_row_error(out, x.double().numpy(), cpus.dequantize().double().numpy(), None) < 1e-5


def check_failure(to_gpu):
    table, out = random(5), torch.zeros(1)
    with pytest.raises(IndexError) as on_cpu:
        pick[1](table, out, 7)
    table, out = to_gpu(table), to_gpu(out)
    pick[1](table, out, 7)
    with pytest.raises(IndexError) as on_gpu:
        tz.synchronize()
    assert str(on_gpu.value) == str(on_cpu.value)
    pick[1](table, out, 3)
    tz.synchronize()
    assert out.cpu()[0] == table.cpu()[3]


def double_buffered(to_gpu, streams, source, result):
    """Three times each row of `source`, uploaded, computed and downloaded on three streams."""
    upload, compute, download = streams
    buffers, sums = ([to_gpu(torch.zeros(source.shape[1])) for _ in range(2)] for _ in range(2))
    used, fetched = [tz.Event(), tz.Event()], [tz.Event(), tz.Event()]

    def run():
        for row in range(len(source)):
            turn = row % 2
            upload.wait(used[turn])
            upload.copy(buffers[turn], source[row])
            compute.wait(upload)
            compute.wait(fetched[turn])
            with compute:
                add_three(buffers[turn], buffers[turn], buffers[turn], sums[turn])
            download.wait(compute.record(used[turn]))
            download.copy(result[row], sums[turn])
            download.record(fetched[turn])

    return run


def check_streams(to_gpu):
    """From strided pageable memory, into pinned memory."""
    streams = [tz.Stream(to_gpu(torch.zeros(1)).device) for _ in range(3)]
    source, result = random(300, 5).T, streams[2].staging((5, 300), torch.float32)
    run = double_buffered(to_gpu, streams, source, result)
    with tz.check_streams():
        run()
    assert torch.equal(result, source + source + source)


def check_graph_across_streams(to_gpu):
    streams = [tz.Stream(to_gpu(torch.zeros(1)).device) for _ in range(3)]
    source, result = random(4, 300), torch.zeros(4, 300)
    run = double_buffered(to_gpu, streams, source, result)
    with tz.Graph().record() as graph:
        run()
    for where in (contextlib.nullcontext(), streams[0]):
        source.mul_(-2)
        with where:
            graph.replay()
        streams[0].synchronize()
        assert torch.equal(result, source + source + source)


def check_host_function(to_gpu):
    """A queued function may use the CPU and its streams. Any use of the GPU is refused."""
    a, host, cpu = to_gpu(torch.ones(8)), torch.ones(8), tz.Stream()
    stream = tz.Stream(a.device)
    stream.call(lambda: tz.Stream().call(int))
    stream.call(lambda: cpu.call(lambda: host.mul_(3)))
    stream.synchronize()
    cpu.synchronize()
    assert host.eq(3).all()
    uses = (lambda: add[1](a, a, a), lambda: stream.copy(a, host), lambda: stream.call(int), stream.record)
    for use in uses:
        stream.call(use)
        with pytest.raises(RuntimeError, match="a function that a GPU's stream runs cannot use a GPU"):
            stream.synchronize()
    assert a.cpu().eq(1).all()


def check_graph_with_host_function(to_gpu):
    stream, calls = tz.Stream(to_gpu(torch.zeros(1)).device), []
    with tz.Graph().record() as graph:
        stream.call(lambda: calls.append(len(calls)))
    for _ in range(3):
        graph.replay()
    assert calls == [0, 1, 2, 3]
