"""`torch.save(model)` writes the paths of classes and functions, so those that 0.1.0 wrote must resolve."""

import pickle

import pytest

pytest.importorskip("transformers")

PATHS = {
    "checkpoints.encodings": "Encoding",
    "checkpoints.quantizing": "Quantized",
    "checkpoints.stacks": "SplitStack TransposedFp8",
    "checkpoints.tensors": "StoredTensor",
    "checkpoints.values": "Value",
    "checkpoints.weights": "Weight",
    "integrations.distributed.experts": "ParallelExperts TravellingExperts",
    "integrations.distributed.layers": "GatheredLinear SummedEmbedding SummedExperts SummedLinear",
    "integrations.distributed.load": "_refuse_to_save _require_same_call",
    "integrations.distributed.ranks": "Ranks",
    "integrations.transformers.architectures": "NotLoaded",
    "integrations.transformers.experts": "Experts",
    "integrations.transformers.layers": "CastLinear CastQuantizedLinear FloatEmbedding FloatLinear",
    "integrations.transformers.llama4": "Llama4Moe",
    "integrations.transformers.running.fast_path": "_gated_mlp _new_instance _norm _router",
    "integrations.transformers.running.forward": "whole_forward",
    "integrations.transformers.running.layerwise": "_gated_mlp _norm _router",
    "integrations.transformers.running.shortcuts": "_blank",
    "integrations.transformers.saving": "_from_stored _to_stored",
}


@pytest.mark.parametrize("module", PATHS)
def test_a_path_in_a_pickled_model_still_loads(module):
    for name in PATHS[module].split():
        assert callable(pickle.loads(f"cterrazzo.{module}\n{name}\n.".encode()))
