"""Running a loaded model on Terrazzo's operators. No module moves, and no weight is copied or renamed."""

from transformers import PreTrainedModel

from terrazzo.integrations.transformers.running.forward import whole_forward
from terrazzo.integrations.transformers.running.layerwise import shortcut_for, use_our_attention
from terrazzo.integrations.transformers.running.shortcuts import add_shortcut

__all__ = ["accelerate"]


def accelerate(model: PreTrainedModel, *, keep_attention: bool = False) -> None:
    """Gives a shortcut to the model, and to each of its modules whose meaning is known."""
    for module in model.modules():
        if shortcut := shortcut_for(module):
            add_shortcut(module, shortcut)
    if not keep_attention:
        use_our_attention(model)
    add_shortcut(model, whole_forward)
