"""Running a loaded model on Terrazzo's operators. No module moves, and no weight is copied or renamed."""

from transformers import PreTrainedModel

from terrazzo.integrations.transformers.running.decoder import family_of
from terrazzo.integrations.transformers.running.forward import whole_forward
from terrazzo.integrations.transformers.running.layerwise import shortcut_for, use_our_attention
from terrazzo.integrations.transformers.running.shortcuts import add_shortcut

__all__ = ["accelerate"]


def accelerate(model: PreTrainedModel) -> None:
    """Gives a shortcut to each module whose meaning is known, and to the whole model if its family is."""
    for module in model.modules():
        if shortcut := shortcut_for(module):
            add_shortcut(module, shortcut)
    use_our_attention(model)
    if family_of(model) is not None:
        add_shortcut(model, whole_forward)
