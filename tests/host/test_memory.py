import pytest
import torch

import terrazzo as tz
from terrazzo.host.memory import recycling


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
