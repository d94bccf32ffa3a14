"""Kernels and operators on a real GPU."""

import pytest
import torch
from runtime import gpu_checks

import terrazzo as tz
from terrazzo.formats import SCHEMES
from terrazzo.runtime.gpus.gpu import find_gpus

GPU = find_gpus()[0] if torch.cuda.is_available() and find_gpus() else {"name": "", "supported": False}

pytestmark = pytest.mark.skipif(
    not GPU["supported"], reason="needs a supported GPU, and PyTorch built for it"
)
not_on_a_mock = pytest.mark.skipif(GPU["name"] == "Mock GPU", reason="a mock GPU cannot run it")


@pytest.mark.parametrize(
    "name", ["strided_vectors", "workspace", "softmax", "matmul", "attention", "quantize"]
)
def test_kernels(name):
    getattr(gpu_checks, f"check_{name}")(torch.Tensor.cuda)


@not_on_a_mock  # the simulator stops at the access
def test_a_kernels_failure_is_raised():
    gpu_checks.check_failure(torch.Tensor.cuda)


@pytest.mark.parametrize(
    "name", ["streams", "graph_across_streams", "host_function", "graph_with_host_function"]
)
def test_streams(name):
    getattr(gpu_checks, f"check_{name}")(torch.Tensor.cuda)


@pytest.mark.parametrize("scheme", list(SCHEMES))
def test_schemes(scheme):
    gpu_checks.check_scheme(torch.Tensor.cuda, scheme)


@not_on_a_mock
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("quantizes_x", [False, True])
@pytest.mark.parametrize("shape", [(1, 512, 7168), (16, 300, 131), (200, 1000, 1024), (1024, 2048, 2048)])
def test_linear(shape, quantizes_x, packs):
    gpu_checks.check_linear(torch.Tensor.cuda, shape, quantizes_x, packs)


@not_on_a_mock
def test_launches_follow_the_work_on_the_current_stream():
    a, out = torch.zeros(2, 1 << 20, device="cuda")
    gpu_checks.add_three(a, a, a, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        gpu_checks.add_three(a.fill_(1), a, a, out)
        assert out.eq(3).all()


@not_on_a_mock
def test_a_graph_replays_with_new_inputs():
    a, out = torch.zeros(2, 1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gpu_checks.add_three(a, a, a, out)
    for value in (1, 5):
        a.fill_(value)
        graph.replay()
        assert out.eq(3 * value).all()


@not_on_a_mock
def test_torchs_capture_takes_a_copy_and_survives_queries_and_refusals():
    a, b, out = torch.zeros(3, 1000, device="cuda")
    stream, graph = tz.Stream("cuda"), torch.cuda.CUDAGraph()
    stream.copy(out, a)  # its event is first queried inside the capture
    with torch.cuda.graph(graph):
        gpu_checks.add_three(a, a, a, b)
        tz.copy(out, b)
        tz.Stream()  # polls every busy queue
        with pytest.raises(RuntimeError, match="not possible while"):
            tz.synchronize()
    a.fill_(2)
    graph.replay()
    tz.synchronize()
    assert out.eq(6).all()


@not_on_a_mock
def test_a_dlpack_result_goes_back_to_its_library():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x, w = gpu_checks.random(4, 256).cuda(), tz.quantize(gpu_checks.random(64, 256).cuda(), "fp8-block128")
    assert torch.equal(torch.from_dlpack(tz.ops.linear(Foreign(x), w)), tz.ops.linear(x, w))
