"""Runs a model of `terrazzo.models` with no engine, on caches that punish a stray read."""

import numpy as np

from terrazzo.models.batch import Batch, PagedCache, StateCache


def random_sequences(*lengths, vocabulary=67):
    rng = np.random.default_rng(0)
    return [rng.integers(1, vocabulary, length).tolist() for length in lengths]


def logits_in_steps(model, sequences, chunks):
    """Every token's logits, where each step gives sequence i the next `chunks[i]` tokens that it has.

    Pools start as NaN, pages are shuffled, and a page that has left its window is taken out of the table.
    """
    rng, B, longest = np.random.default_rng(1), len(sequences), max(map(len, sequences))
    paged = [each for each in model.needs if isinstance(each, PagedCache)]
    sizes = {each.window: max(16, *(p.ratio for p in paged if p.window == each.window)) for each in paged}
    tables = {
        window: rng.permutation(B * -(-longest // size)).reshape(B, -1) for window, size in sizes.items()
    }
    shapes = {each: (tables[each.window].size, sizes[each.window] // each.ratio) for each in paged}
    shapes |= {each: (B,) for each in model.needs if isinstance(each, StateCache)}
    pools = {each: np.full((*shape, *each.shape), np.nan, each.dtype.name) for each, shape in shapes.items()}

    done, results = [0] * B, [[] for _ in sequences]
    while live := [i for i in range(B) if done[i] < len(sequences[i])]:
        new = [sequences[i][done[i] : done[i] + chunks[i]] for i in live]
        counts, tokens = list(map(len, new)), np.concatenate(new)
        for i, count in zip(live, counts, strict=True):
            for window in filter(None, tables):
                tables[window][i, : max(done[i] - window + 1, 0) // sizes[window]] = -1
            done[i] += count
        T = len(tokens)
        batch = Batch(model.needs, pools, sequences=len(live), tokens=T, outputs=T, max_length=longest)
        own = {window: table[live] for window, table in tables.items()}
        batch.write(tokens, counts, [done[i] for i in live], own, state_slots=live, outputs=np.arange(T))
        for i, logits in zip(live, np.split(model(batch), np.cumsum(counts)[:-1]), strict=True):
            results[i].append(logits)
    return [np.concatenate(each) for each in results]


def worst_row(actual, expected):
    assert actual.shape == expected.shape
    return np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def assert_same_logits(model, sequences, expected, limit=1e-4):
    """Alone in one chunk; and in a ragged batch of chunked prefill and decode, which ends as decode alone."""
    assert worst_row(logits_in_steps(model, sequences[:1], [len(sequences[0])])[0], expected[0]) < limit
    chunks = [(19, 1, 7, 1)[i % 4] for i in range(len(sequences))]
    for actual, wanted in zip(logits_in_steps(model, sequences, chunks), expected, strict=True):
        assert worst_row(actual, wanted) < limit
