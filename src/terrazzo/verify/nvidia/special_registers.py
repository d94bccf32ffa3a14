"""PTX's special registers, such as %tid.x, as functions of the rows that a warp starts with."""

import math
from collections.abc import Callable

from terrazzo.verify.emulation.steps import Lanes, Steps, Unsupported
from terrazzo.verify.nvidia.native import state
from terrazzo.verify.nvidia.storage import Storage
from terrazzo.verify.nvidia.syntax import Malformed

_UNMODELLED = (
    "%clock",
    "%globaltimer",
    "%pm",
    "%envreg",
    "%smid",
    "%nsmid",
    "%gridid",
    "%reserved_",
    "%total_",
)


def _coordinate(number: Lanes, sizes: int, axis: int) -> Lanes:
    for earlier in range(axis):
        number //= Lanes(number.steps, sizes + earlier)
    return number % Lanes(number.steps, sizes + axis)


def _cluster_id(steps: Steps, axis: int) -> Lanes:
    return _coordinate(Lanes(steps, state.CLUSTER_NUMBER), state.CLUSTERS, axis)


def _id_in_cluster(steps: Steps, axis: int) -> Lanes:
    return _coordinate(Lanes(steps, state.RANK), state.CLUSTER, axis)


def _thread_id(steps: Steps, axis: int) -> Lanes:
    return _coordinate(Lanes(steps, state.WARP_IN_CTA) * state.LANES + steps.lane, state.BLOCK, axis)


def cluster_size(steps: Steps) -> Lanes:
    return math.prod(
        (Lanes(steps, state.CLUSTER + axis) for axis in (1, 2)), start=Lanes(steps, state.CLUSTER)
    )


_ALONG_AXES: dict[str, Callable[[Steps, int], Lanes]] = {
    "%tid": _thread_id,
    "%ntid": lambda steps, axis: Lanes(steps, state.BLOCK + axis),
    "%ctaid": lambda steps, axis: (
        _cluster_id(steps, axis) * Lanes(steps, state.CLUSTER + axis) + _id_in_cluster(steps, axis)
    ),
    "%nctaid": lambda steps, axis: Lanes(steps, state.CLUSTERS + axis) * Lanes(steps, state.CLUSTER + axis),
    "%clusterid": _cluster_id,
    "%nclusterid": lambda steps, axis: Lanes(steps, state.CLUSTERS + axis),
    "%cluster_ctaid": _id_in_cluster,
    "%cluster_nctaid": lambda steps, axis: Lanes(steps, state.CLUSTER + axis),
}
_PLAIN: dict[str, Callable[[Steps], Lanes]] = {
    "WARP_SZ": lambda steps: steps.constant(state.LANES),
    "%laneid": lambda steps: steps.lane,
    "%warpid": lambda steps: Lanes(steps, state.WARP_IN_CTA),
    "%lanemask_eq": lambda steps: 1 << steps.lane,
    "%lanemask_lt": lambda steps: (1 << steps.lane) - 1,
    "%lanemask_le": lambda steps: (2 << steps.lane) - 1,
    "%lanemask_gt": lambda steps: -2 << steps.lane,
    "%lanemask_ge": lambda steps: -1 << steps.lane,
    "%cluster_ctarank": lambda steps: Lanes(steps, state.RANK),
    "%cluster_nctarank": cluster_size,
    "%is_explicit_cluster": lambda steps: cluster_size(steps) > 1,
    "%dynamic_smem_size": lambda steps: Lanes(steps, state.DYNAMIC_SHARED_BYTES),
}


def special_register(storage: Storage, name: str) -> Lanes | None:
    stem, _, axis = name.partition(".")
    if name in _PLAIN:
        value = _PLAIN[name](storage.steps)
    elif stem in _ALONG_AXES and axis in ("x", "y", "z"):
        value = _ALONG_AXES[stem](storage.steps, "xyz".index(axis))
    elif name.startswith(_UNMODELLED):
        raise Unsupported(f"the special register {name} is not emulated")
    else:
        return None
    if "cluster" in name and storage.module.target.number < 90:
        raise Malformed(f"{name} needs sm_90 or later")
    return value
