from contextlib import nullcontext

import numpy as np
import pytest
import torch

import terrazzo as tz
from terrazzo.host.memory import Recycler, recycling


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_memory_is_reused_only_once_every_view_has_gone(mode):
    x = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    expected = tz.ops.rms_norm(x)
    with mode(), recycling():
        first = tz.ops.rms_norm(x)
        address, view = first.data_ptr(), first[3:].detach().numpy()
        del first
        second = tz.ops.rms_norm(-x)
        assert second.data_ptr() != address and (view == expected[3:].numpy()).all()
        del view
        assert tz.ops.rms_norm(x).data_ptr() == address
    assert second.equal(-expected)
    tz.ops.rms_norm(x).resize_(512, 512)  # outside, results own their memory


@pytest.mark.parametrize("reuses", [False, True])
@pytest.mark.parametrize("is_queued", [False, True])
def test_a_graphs_results_share_memory_only_if_asked_and_off_streams(reuses, is_queued):
    x, addresses = np.random.default_rng(0).standard_normal((4, 512), np.float32), set()
    scope = tz.Stream() if is_queued else nullcontext()
    with recycling(Recycler(reuses_in_graphs=reuses)), tz.Graph().record() as graph, scope:
        kept = y = tz.ops.rms_norm(x)[1:]
        for _ in range(6):
            y = tz.ops.rms_norm(y[::-1])
            addresses.add(y.ctypes.data)
    assert len(addresses) == (2 if reuses and not is_queued else 6)
    x *= -1
    graph.replay()
    expected = x[1:] / np.sqrt(np.mean(x[1:] ** 2, 1, keepdims=True))
    np.testing.assert_allclose([kept, y], [expected, expected], rtol=1e-4)
