"""The `Weights` of a checkpoint."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from terrazzo.checkpoints.names import refuse_order
from terrazzo.checkpoints.tensors import FLOATS, Array
from terrazzo.checkpoints.weight_cache import Wanted, mapped_weights
from terrazzo.checkpoints.weights import Shard, Weight
from terrazzo.formats.dtypes import DType
from terrazzo.models.catalog import HEAD, TABLE, Catalog
from terrazzo.models.weights import Embedding, Experts, Linear, Matrix, Tensor, Weights
from terrazzo.ops.quantized_tensor import QuantizedTensor

# Copies a NumPy array to a GPU.
Place: TypeAlias = Callable[[Array], Tensor]


class StoredWeights(Weights):
    """Weights from a checkpoint, on which a model is built twice: before `load`, and after it.

    Before, each request is checked and noted, and a matrix is only zeros that take no memory. So a bad
    checkpoint is refused before anything large is read. A subclass picks a rank's part of each with `shard`.
    """

    def __init__(self, catalog: Catalog, dtype: DType, precision: str, place: Place | None) -> None:
        self.catalog, self.dtype, self.precision, self._place = catalog, dtype, precision, place
        # The copies for inner prefixes share these.
        self._requests: list[tuple[str, Shard | None]] = []
        self._loaded: dict[str, Matrix] = {}
        self._orders: dict[bytes, Tensor] = {}

    def shard(self, name: str) -> Shard | None:
        """Return the part to read of the tensor `name` under this prefix, or None for all of it."""
        return None

    def load(self) -> None:
        """Map the weights that were asked for, or copy them to the GPU."""
        wanted = dict(self._wanted(key, shard) for key, shard in self._requests)
        if self._place is None:
            self._loaded |= mapped_weights(self.catalog.checkpoint, wanted)
        else:
            self._loaded |= {
                name: self._placed(weight.read(shard), is_table)
                for name, (weight, shard, is_table, *_) in wanted.items()
            }

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.catalog

    def kv_scales(self) -> tuple[float, float]:
        keys, values = (
            self.catalog.cache_scale(self.prefix, each) for each in self.catalog.checkpoint.kv_scales
        )
        return keys, values

    def tensor(self, name: str, *shape: int) -> Tensor:
        dtypes = FLOATS if name.endswith(("weight", "bias")) else (*FLOATS, "I32", "I64")
        weight = self.catalog.find(self.prefix + name, shape, dtypes)
        return self.place(weight.cut(weight.first.tensor.read_widened(), self.shard(name)))

    def matrix(self, name: str, N: int, K: int) -> Matrix:
        weight = self.catalog.find(f"{self.prefix}{name}.weight", (N, K), is_matrix=True)
        refuse_order(weight.first, "a matrix that is cut up by head")
        shard = self.shard(f"{name}.weight")
        return weight.read(shard) if self._loaded else _blank(weight, shard)

    def place(self, matrix: Matrix) -> Matrix:
        return self._placed(matrix) if self._loaded else matrix

    def linear(self, name: str, N: int, K: int, *, bias: bool = False) -> Linear:
        weight = self.catalog.find(f"{self.prefix}{name}.weight", (N, K), is_matrix=True)
        biases = self.tensor(f"{name}.bias", N) if bias else None
        matrix, precision = (
            self._request(f"{name}.weight", weight),
            self._precision_of(f"{self.prefix}{name}.weight"),
        )
        return Linear(matrix, biases, precision, order=self._order(weight))

    def _order(self, weight: Weight) -> Tensor | None:
        """Place a weight's order of columns. Layers with the same input share one, and so can be fused."""
        if (order := weight.order) is None:
            return None
        if not self._loaded:
            return order
        if (key := order.tobytes()) not in self._orders:
            self._orders[key] = self._placed(order)
        return self._orders[key]

    def embedding(self, name: str, V: int, D: int) -> Embedding:
        table = self.catalog.find(f"{self.prefix}{name}.weight", (V, D))
        refuse_order(table.first, "an embedding")
        return Embedding(self._request(f"{name}.weight", table), self.dtype)

    def lm_head(self, name: str, V: int, D: int, *, tied_to: Embedding | None) -> Linear:
        # As in transformers, an output matrix that the checkpoint holds wins over the tie.
        if tied_to is not None and f"{name}.weight" not in self:
            self.catalog.sources.setdefault(HEAD, self.catalog.sources[TABLE])
        return self.linear(name, V, D)

    def experts(
        self, name: str, E: int, D: int, width: int, *, bias: bool = False, **options: Any
    ) -> Experts:
        # That activation is gpt-oss's own, and so is the layout: [E, K, N], with gate and up in turn.
        is_gpt_oss = options.get("activation") == "swiglu"

        def stack(part: str, *shape: int) -> Matrix:
            layout = is_gpt_oss and part.startswith("gate_up"), is_gpt_oss and len(shape) == 3
            return self._request(
                f"{name}.{part}", self.catalog.stack(f"{self.prefix}{name}.{part}", shape, *layout)
            )

        w1, w2 = stack("gate_up_proj", E, 2 * width, D), stack("down_proj", E, D, width)
        if self.precision == "int8" and any(isinstance(each, QuantizedTensor) for each in (w1, w2)):
            options |= {"precision": self.precision}
        if bias:
            options |= {
                "bias1": stack("gate_up_proj_bias", E, 2 * width),
                "bias2": stack("down_proj_bias", E, D),
            }
        return Experts(w1, w2, options)

    def _request(self, name: str, weight: Weight) -> Matrix:
        key, shard = self.prefix + name, self.shard(name)
        if self._loaded:
            return self._loaded[self._wanted(key, shard)[0]]
        self._requests.append((key, shard))
        return _blank(weight, shard)

    def _wanted(self, key: str, shard: Shard | None) -> tuple[str, Wanted]:
        """Name a request. A tied output matrix takes the table's name, and so shares its floats."""
        weight = self.catalog.sources[key]
        if key == TABLE and weight.encoding:
            return f"rows of {TABLE} {shard}", Wanted(weight, shard, is_table=True)
        name = TABLE if weight is self.catalog.sources.get(TABLE) else key
        sections, is_for_int8 = 2 if key.endswith("gate_up_proj") else 1, self._precision_of(key) == "int8"
        return f"{name} {shard}", Wanted(weight, shard, False, sections, is_for_int8)

    def _precision_of(self, key: str) -> str:
        """The output matrix is exact under int8, since its errors would reach the logits undiluted."""
        is_head = key == HEAD and self.precision == "int8"
        return "exact" if is_head or not self.catalog.sources[key].encoding else self.precision

    def _placed(self, matrix: Matrix, is_table: bool = False) -> Matrix:
        if not isinstance(matrix, QuantizedTensor):
            return matrix if self._place is None else self._place(matrix)
        if self._place is not None:
            extras = {"offset": matrix.offset, "tensor_scale": matrix.tensor_scale}
            named = {name: self._place(extra) for name, extra in extras.items() if extra is not None}
            matrix = QuantizedTensor(
                self._place(matrix.data), self._place(matrix.scale), matrix.scheme, **named
            )
        return matrix if is_table else matrix.packed()


def _blank(weight: Weight, shard: Shard | None) -> Array:
    return np.broadcast_to(np.float32(0), weight.shape_of(shard))
