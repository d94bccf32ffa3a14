"""Runs a loaded model on Terrazzo's operators. No module moves, and no weight is copied or renamed."""

from transformers import PreTrainedModel

from terrazzo.integrations.transformers.running.fast_path import (
    add_fast_path,
    fast_path_for,
    use_our_attention,
)
from terrazzo.integrations.transformers.running.forward import whole_forward

__all__ = ["accelerate"]


def accelerate(model: PreTrainedModel, *, keep_attention: bool = False) -> None:
    """Add fast paths to a transformers model, and to each of its modules whose code is recognised.

    `load_model` has done this already. A call that a fast path cannot serve runs the module's own `forward`.

    Args:
        model: A causal language model on the CPU, which is changed in place.
        keep_attention: Leave the model's attention implementation as it is.
    """
    for module in model.modules():
        if fast_path := fast_path_for(module):
            add_fast_path(module, fast_path)
    if not keep_attention:
        use_our_attention(model)
    add_fast_path(model, whole_forward)
