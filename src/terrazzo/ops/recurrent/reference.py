"""What the recurrent operators compute, in float64. For tests and benchmarks only.

Each function takes its operator's arguments, and returns the result and the new value of `state`.
"""

from collections.abc import Iterator

import numpy as np

from terrazzo.ops.gemm.reference import Array


def _sequences(
    state: Array, slots: Array, query_indptr: Array, lengths: Array
) -> Iterator[tuple[slice, Array]]:
    """Each sequence's tokens, and a view of its state, which is zeroed if it has no earlier tokens."""
    for slot, start, stop, length in zip(slots, query_indptr[:-1], query_indptr[1:], lengths, strict=True):
        if start < stop:
            if length == stop - start:
                state[slot] = 0
            yield slice(start, stop), state[slot]


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


def short_conv(
    x: Array,
    weight: Array,
    state: Array,
    slots: Array,
    query_indptr: Array,
    lengths: Array,
    *,
    bias: Array | None = None,
) -> tuple[Array, Array]:
    (C, W), state = weight.shape, state.astype(np.float64)
    rows, total = x.astype(np.float64).reshape(len(x), C), np.zeros((len(x), C))
    for tokens, history in _sequences(state, slots, query_indptr, lengths):
        inputs, count = np.concatenate([history, rows[tokens]]), tokens.stop - tokens.start
        windows = np.lib.stride_tricks.sliding_window_view(inputs, W, axis=0)[-count:]
        total[tokens], history[:] = (windows * weight.astype(np.float64)).sum(axis=2), inputs[count:]
    if bias is not None:
        total += bias.astype(np.float64)
    return (total * _sigmoid(total)).reshape(x.shape), state


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    slots: Array,
    query_indptr: Array,
    lengths: Array,
    *,
    scale: float | None = None,
) -> tuple[Array, Array]:
    q, k, v, a, b, a_log, dt_bias, state = (
        each.astype(np.float64) for each in (q, k, v, a, b, a_log, dt_bias, state)
    )
    q, k = (
        (each / np.sqrt(np.square(each).sum(2, keepdims=True) + 1e-6)).repeat(v.shape[1] // k.shape[1], 1)
        for each in (q, k)
    )
    decay = np.exp(-np.exp(a_log) * np.logaddexp(0, a.reshape(v.shape[:2]) + dt_bias))
    beta, result = _sigmoid(b.reshape(v.shape[:2])), np.zeros_like(v)
    for tokens, S in _sequences(state, slots, query_indptr, lengths):
        for t in range(tokens.start, tokens.stop):
            S *= decay[t, :, None, None]
            delta = beta[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], S))
            S += k[t, :, :, None] * delta[:, None, :]
            result[t] = np.einsum("hk,hkv->hv", q[t], S)
    return result * (q.shape[2] ** -0.5 if scale is None else scale), state
