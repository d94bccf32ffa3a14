"""An opened checkpoint: checked as a whole, then read one tensor at a time."""

import os
from pathlib import Path

import numpy as np

from terrazzo.checkpoints import fp8
from terrazzo.checkpoints.files import CONFIG, INDEX, WEIGHTS, read_json, read_weight_map
from terrazzo.checkpoints.hub import locate
from terrazzo.checkpoints.tensors import StoredTensor, list_tensors
from terrazzo.formats import Scheme
from terrazzo.ops import QuantizedTensor, quantize


class Checkpoint:
    """`tensors` lists everything but scales, which `scales` has under their weights' names."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.folder = locate(name_or_folder)
        self.config_file = self.folder / CONFIG
        if not self.config_file.is_file():
            raise FileNotFoundError(f"{self.folder} is not a checkpoint: it has no {CONFIG}")
        self.config = read_json(self.config_file)
        self.scheme = fp8.scheme_of(self.config, self.config_file)
        self.weights_file, stored = _list_weights(self.folder)
        self.nbytes = sum(tensor.nbytes for tensor in stored.values())
        self.scales = fp8.pair_scales(stored, self.scheme)
        scale_names = {scale.name for scale in self.scales.values()}
        self.tensors = {name: tensor for name, tensor in stored.items() if name not in scale_names}

    def read_quantized(self, name: str, scheme: Scheme) -> QuantizedTensor:
        """The weight as it is stored if that is FP8, or else quantised to `scheme`."""
        weight = self.tensors[name]
        if name in self.scales:
            quantized = QuantizedTensor(weight.read(), self.scales[name].read(), scheme.name)
        else:
            quantized = quantize(weight.read(), scheme.name)
        # A weight that is not finite makes its block's scale NaN, so one check covers both cases.
        if not np.isfinite(quantized.scale).all():
            raise ValueError(f"{self.scales.get(name, weight)} holds NaN or infinity")
        return quantized


def _list_weights(folder: Path) -> tuple[Path, dict[str, StoredTensor]]:
    # The single file wins over an index, as in transformers.
    if (folder / WEIGHTS).is_file():
        return folder / WEIGHTS, list_tensors(folder / WEIGHTS)
    if (folder / INDEX).is_file():
        return folder / INDEX, _list_shards(folder / INDEX)
    raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}; pickled weights are never read")


def _list_shards(index: Path) -> dict[str, StoredTensor]:
    shards: dict[str, dict[str, StoredTensor]] = {}
    tensors = {}
    for name, shard in read_weight_map(index).items():
        file = index.parent / shard
        if shard not in shards:
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing; {INDEX} says that it holds {name}")
            shards[shard] = list_tensors(file)
        if name not in shards[shard]:
            raise ValueError(f"{file} has no tensor {name}, though {INDEX} says so")
        tensors[name] = shards[shard][name]
    return tensors
