"""Gathers rows, and adds them back. A negative index, or a place past `live_tokens`, names no row."""

from typing import Any, NamedTuple

import terrazzo as tz
from terrazzo.ops.quantization.blocks import Recipe
from terrazzo.ops.quantization.kernels import deliver_rows
from terrazzo.ops.rowwise.rows import THREADS, WIDTH, is_cpu, my_share, prefetch_tile, workgroups_for

_NONE = -1
_LINKERS_ON_GPU = 256


@tz.function
def _live(indices: tz.Tensor, live_tokens: Any) -> Any:
    if live_tokens is None:
        return indices.shape[0]
    tz.require(live_tokens[0] >= 0, f"live_tokens is {live_tokens[0]}; it should not be negative")
    return min(live_tokens[0], indices.shape[0])


@tz.function
def _checked(tensor: tz.Tensor, name: str, at: Any, limit: Any) -> Any:
    index = tensor[at].to(tz.int64)
    tz.require(index < limit, f"{name}[{at}] is {index}; it should be less than {limit}")
    return index


class _GatheredRow(NamedTuple):
    x: tz.Tensor
    token: Any
    following: Any
    score: Any

    @tz.function
    def values(self, start: Any) -> Any:
        return self.x[tz.span(self.token, 1), tz.span(start, WIDTH)].reshape(WIDTH) * self.score

    @tz.function
    def look_ahead(self, start: Any) -> None:
        prefetch_tile(self.x, self.following, start)


class _Gathered(NamedTuple):
    x: tz.Tensor
    indices: tz.Tensor
    scores: Any
    expert_ids: Any
    live: Any

    @tz.function
    def row(self, at: Any) -> _GatheredRow:
        token, score = _NONE, 1.0
        if at < _live(self.indices, self.live):
            token = _checked(self.indices, "indices", at, self.x.shape[0])
        if self.expert_ids is not None and token >= 0:
            expert = _checked(self.expert_ids, "expert_ids", at, self.scores.shape[1])
            if expert < 0:
                token = _NONE
            else:
                score = self.scores[token, expert].to(tz.float32)
        if self.expert_ids is None and self.scores is not None and token >= 0:
            score = self.scores[at].to(tz.float32)
        return _GatheredRow(self.x, token, self.indices[min(at + 1, self.indices.shape[0] - 1)], score)


@tz.program
def gather_scale_program(
    x: tz.Tensor,
    indices: tz.Tensor,
    scores: tz.Tensor | None,
    expert_ids: tz.Tensor | None,
    live_tokens: tz.Tensor | None,
    out: tz.Tensor,
    scale: tz.Tensor | None,
    extra: tz.Tensor | None,
    ceiling: tz.Tensor | None,
    recipe: tz.Const[Recipe | None],
) -> None:
    deliver_rows(_Gathered(x, indices, scores, expert_ids, live_tokens), out, scale, extra, ceiling, recipe)


@tz.kernel
def _link(indices: tz.Tensor, live_tokens: tz.Tensor | None, heads: tz.Tensor, following: tz.Tensor) -> None:
    """Chains, in ascending order, the places that name each row. A row has one owner, so no atomics."""
    threads = tz.target().threads
    me, everyone = tz.program_id(0) * threads + tz.thread_id(), tz.num_programs(0) * threads
    for token in range(me, heads.shape[0], everyone):
        heads[token] = _NONE
    for at in range(_live(indices, live_tokens) - 1, -1, -1):
        if indices[at] >= 0 and indices[at] & (everyone - 1) == me:
            token = _checked(indices, "indices", at, heads.shape[0])
            following[at] = heads[token]
            heads[token] = at


@tz.kernel
def _add_chains(out: tz.Tensor, x: tz.Tensor, heads: tz.Tensor, following: tz.Tensor) -> None:
    tz.set_workgroup(THREADS)
    first, last = my_share(out.shape[0])
    for token in range(first, last):
        for start in range(0, 0 if heads[token] == _NONE else out.shape[1], WIDTH):
            columns, at = tz.span(start, WIDTH), heads[token]
            total = out[token, columns].to(tz.float32)
            while at != _NONE:
                prefetch_tile(x, at, start + WIDTH)
                total += x[at, columns]
                at = following[at]
            out[token, columns] = total


@tz.program
def scatter_add_program(
    out: tz.Tensor, x: tz.Tensor, indices: tz.Tensor, live_tokens: tz.Tensor | None
) -> None:
    (tokens, columns), places = out.shape, x.shape[0]
    heads, following = tz.workspace(tokens, tz.int64), tz.workspace(places, tz.int64)
    linkers = 1
    while not is_cpu() and linkers < min(tokens // tz.target().threads, _LINKERS_ON_GPU):
        linkers *= 2
    _link[linkers](indices, live_tokens, heads, following)
    _add_chains[workgroups_for(tokens, places * columns)](out, x, heads, following)
