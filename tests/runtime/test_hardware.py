"""Kernels and operators on a real GPU."""

import pytest
import torch
from runtime import gpu_checks

import terrazzo as tz
from terrazzo.runtime.gpus.registry import find_gpus

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and any(gpu["supported"] for gpu in find_gpus()[:1])),
    reason="needs a supported GPU, and PyTorch built for it",
)


@pytest.mark.parametrize(
    "name", ["strided_vectors", "workspace", "softmax", "matmul", "attention", "quantize", "failure"]
)
def test_kernels(name):
    getattr(gpu_checks, f"check_{name}")(torch.Tensor.cuda)


@pytest.mark.parametrize("name", ["streams", "graph_across_streams"])
def test_streams(name):
    getattr(gpu_checks, f"check_{name}")(torch.Tensor.cuda)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("quantizes_x", [False, True])
@pytest.mark.parametrize("shape", [(1, 512, 7168), (16, 300, 131), (200, 1000, 1024), (1024, 2048, 2048)])
def test_linear(shape, quantizes_x, packs):
    gpu_checks.check_linear(torch.Tensor.cuda, shape, quantizes_x, packs)


def test_launches_follow_the_work_on_the_current_stream():
    a, out = torch.zeros(2, 1 << 20, device="cuda")
    gpu_checks.add_three(a, a, a, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        gpu_checks.add_three(a.fill_(1), a, a, out)
        assert out.eq(3).all()


def test_a_graph_replays_with_new_inputs():
    a, out = torch.zeros(2, 1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gpu_checks.add_three(a, a, a, out)
    for value in (1, 5):
        a.fill_(value)
        graph.replay()
        assert out.eq(3 * value).all()


def test_a_dlpack_result_goes_back_to_its_library():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x, w = gpu_checks.random(4, 256).cuda(), tz.quantize(gpu_checks.random(64, 256).cuda(), "fp8-block128")
    assert torch.equal(torch.from_dlpack(tz.ops.linear(Foreign(x), w)), tz.ops.linear(x, w))
