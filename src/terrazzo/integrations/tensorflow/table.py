"""The table of the device's ops: for each, the family of the glue that runs it, and its dtypes."""

from collections.abc import Iterator
from typing import NamedTuple

from terrazzo.integrations.tensorflow.kernels.formulas import FORMULAS, USES
from terrazzo.integrations.tensorflow.kernels.movement import COMBINERS, GATHER, OVERWRITE
from terrazzo.integrations.tensorflow.kernels.reductions import REDUCTIONS

_MATRICES = ("float32", "bfloat16")
_FLOATS = (*_MATRICES, "float16")
# TensorFlow keeps int32 tensors, which are mostly shapes, on the host, and has kernels of its own for them.
_DATA = (*_FLOATS, "int64", "uint8", "bool")
_ALL = (*_DATA, "int32")


class Op(NamedTuple):
    family: str
    # For each of the op's type attributes. Those that its definition does not allow are left out.
    dtypes: tuple[str, ...]
    # The inputs that the glue reads itself, in host memory.
    on_host: str = ""
    # The family asks for them by their places here.
    attributes: str = ""
    variant: int = 0


def _elementwise() -> Iterator[tuple[str, Op]]:
    for name, (formula, family, attribute) in USES.items():
        dtypes: tuple[str, ...] = _DATA if FORMULAS[formula].takes_integers else _FLOATS
        if family == "cast":
            dtypes = _ALL
        elif name.startswith("Assign"):  # TensorFlow's own kernel would not wait for ours, in any dtype
            dtypes = tuple(each for each in _ALL if each != "bool")
        yield name, Op(family, dtypes, "", attribute or "", formula)


_REDUCTION = {name: number for number, name in enumerate(REDUCTIONS)}
_SCATTER = {name: number for number, name in enumerate(COMBINERS)}
_MASKS = "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"

OPS = {
    **dict(_elementwise()),
    "StatelessRandomUniformV2": Op("uniform", _FLOATS, "shape key counter alg"),
    "SyncDevice": Op("synchronize", ()),
    # products.c
    "MatMul": Op("matmul", _MATRICES, "", "transpose_a transpose_b"),
    "BatchMatMulV2": Op("batch_matmul", _MATRICES, "", "adj_x adj_y"),
    "TerrazzoLinear": Op("linear", _MATRICES),
    # reductions.c
    **{name: Op("reduce", _FLOATS, "reduction_indices", "keep_dims", at) for name, at in _REDUCTION.items()},
    "All": Op("reduce", (), "reduction_indices", "keep_dims", _REDUCTION["Min"]),
    "Any": Op("reduce", (), "reduction_indices", "keep_dims", _REDUCTION["Sum"]),
    "Mean": Op("mean", _FLOATS, "reduction_indices", "keep_dims", _REDUCTION["Sum"]),
    "BiasAddGrad": Op("bias_gradient", _FLOATS, "", "data_format"),
    "ArgMax": Op("find_extreme", _FLOATS, "dimension", variant=1),
    "ArgMin": Op("find_extreme", _FLOATS, "dimension", variant=-1),
    "Softmax": Op("softmax", _MATRICES),
    "LogSoftmax": Op("softmax", _MATRICES, variant=1),
    "SoftmaxCrossEntropyWithLogits": Op("cross_entropy", _FLOATS),
    "SparseSoftmaxCrossEntropyWithLogits": Op("sparse_cross_entropy", _FLOATS, "labels"),
    # copies.c
    "Fill": Op("fill", _DATA, "dims"),
    "BroadcastTo": Op("broadcast_to", _DATA, "shape"),
    "Tile": Op("tile", _DATA, "multiples"),
    "Transpose": Op("transpose", _DATA, "perm"),
    "ReverseV2": Op("reverse", _DATA, "axis"),
    "Bitcast": Op("bitcast", _ALL),
    "Copy": Op("bitcast", _ALL),
    "Slice": Op("slice", _DATA, "begin size"),
    "StridedSlice": Op("strided_slice", _DATA, "begin end strides", _MASKS),
    "StridedSliceGrad": Op("strided_slice_gradient", _DATA, "shape begin end strides", _MASKS),
    "ResourceStridedSliceAssign": Op("assign_slice", _DATA, "begin end strides", _MASKS),
    "Pad": Op("pad", _DATA, "paddings"),
    "PadV2": Op("pad", _DATA, "paddings"),
    "ConcatV2": Op("concatenate", _DATA, "axis"),
    "Pack": Op("stack", _DATA, "", "axis"),
    "Unpack": Op("unstack", _DATA, "", "axis"),
    "Split": Op("split", _DATA, "split_dim"),
    "SplitV": Op("split", _DATA, "size_splits split_dim"),
    # indexing.c
    "GatherV2": Op("gather", _DATA, "indices axis", "batch_dims", GATHER),
    "ResourceGather": Op("gather", _DATA, "indices", "batch_dims", GATHER),
    "ResourceScatterUpdate": Op("scatter", _DATA, "indices", variant=OVERWRITE),
    **{f"ResourceScatter{name}": Op("scatter", _FLOATS, "indices", "", at) for name, at in _SCATTER.items()},
    "UnsortedSegmentSum": Op("segment_sum", _FLOATS, "segment_ids num_segments", variant=_SCATTER["Add"]),
    "OneHot": Op("one_hot", _DATA, "indices depth", "axis"),
}
