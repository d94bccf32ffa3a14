"""An engine over a cheap model in NumPy, whose logits change with any cached row or state that it reads."""

import json
from collections import Counter

import numpy as np
from safetensors.numpy import save_file

import terrazzo as tz
from terrazzo.engine.runner import Runner
from terrazzo.models.batch import PagedCache, StateCache

VOCABULARY, PRIME = 23, 1_000_003
LOGITS = np.random.default_rng(0).standard_normal((1009, VOCABULARY), np.float32)
# No fake model generates these. The first makes its logits NaN, and the second makes its step raise.
POISON, BOMB = VOCABULARY - 2, VOCABULARY - 1
LOGITS[:, POISON:] = -1e4
LOGPROBS = LOGITS - np.log(np.exp(LOGITS.astype(np.float64)).sum(1, keepdims=True))

# The window and the ratio of each layer's cache, or "state".
KINDS = {
    "full": [(None, 1)],
    "window": [(21, 1)],
    "mixed": [(None, 1), (21, 1), (1, 1), (70, 1)],
    "compressed": [(8, 1), (None, 4), (None, 64), (64, 1), (3, 4)],
    "odd ratio": [(None, 1), (None, 3)],
    "hybrid": ["state", (None, 1), "state"],
    "recurrent": ["state"],
    "everything": [(None, 32), "state", (40, 1)],
}


def _attend(hidden, indices, rows, window, ratio):
    """Mix into each token the sum of the rows that it sees, each weighted by its place."""
    sums = np.concatenate([[0], np.cumsum(rows * (1 + np.arange(len(rows))) % PRIME)])
    ends = (indices + 1) // ratio
    return (hidden * 31 + sums[ends] - sums[np.maximum(ends - window, 0) if window else 0]) % PRIME


def _recur(hidden, state):
    states = []
    for each in hidden.tolist():
        states.append(state := (state * 131 + each) % PRIME)
    return np.array(states)


def reference(kind, tokens):
    """The row of `LOGITS` after each token, with no cache."""
    indices = np.arange(len(tokens))
    hidden = np.array(tokens) * 7919 + indices
    for layer in KINDS[kind]:
        if layer == "state":
            hidden = _recur(hidden, 0)
        else:
            hidden = _attend(hidden, indices, hidden[layer[1] - 1 :: layer[1]], *layer)
    return hidden % len(LOGITS)


class FakeModel:
    vocab_size, max_length = VOCABULARY, 4096

    def __init__(self, kind):
        self.needs = [
            StateCache("state", (1,), tz.int64)
            if each == "state"
            else PagedCache("rows", (2, 1), tz.int64, *each)
            for each in KINDS[kind]
        ]
        self.steps = []  # the tokens of each sequence in each

    def __call__(self, batch):
        bounds = batch.query_indptr
        self.steps.append(np.diff(bounds).tolist())
        hidden = batch.tokens.astype(np.int64) * 7919 + batch.indices
        for cache in self.needs:
            if isinstance(cache, PagedCache):
                pool, table, slots = batch.pages(cache)
                pages, rows = np.divmod(slots[slots >= 0], pool.shape[1])
                pool[pages, rows, :, 0] = hidden[slots >= 0, None]
            for b, slot in enumerate(batch.state_slots):
                own = slice(bounds[b], bounds[b + 1])
                if isinstance(cache, StateCache):
                    states = batch.pools[cache]
                    hidden[own] = _recur(hidden[own], int(states[slot, 0]) if batch.indices[own][0] else 0)
                    states[slot] = hidden[own][-1]
                else:
                    rows = np.where(table[b, :, None] < 0, -1, pool[table[b], :, 1, 0]).ravel()
                    hidden[own] = _attend(hidden[own], batch.indices[own], rows, cache.window, cache.ratio)
        if BOMB in batch.tokens:
            raise RuntimeError("the bomb went off")
        logits = LOGITS[hidden % len(LOGITS)]
        logits[batch.tokens == POISON] = np.nan
        return logits[batch.outputs]


class EagerRunner(Runner):
    """A graph would not repeat NumPy's work."""

    def _decode(self, *sizes):
        decode = super()._decode(*sizes)
        decode.uses = 0
        return decode


class FakeEngine(tz.Engine):
    def __init__(self, folder, kind="full", config=(), **options):
        (folder / "config.json").write_text(json.dumps({"model_type": "fake", **dict(config)}))
        save_file({"unused": np.zeros(1, np.float32)}, folder / "model.safetensors")
        self.kind, self.model = kind, FakeModel(kind)
        super().__init__(folder, **options)

    def _load_model(self, **options):
        return self.model

    def _make_runner(self, model, layout, placement):
        return EagerRunner(model, layout, placement)

    @property
    def cache(self):
        return self._loop.scheduler.cache

    def check_result(self, done):
        """A greedy completion is what the model gives without a cache."""
        prompt, tokens = done.prompt_token_ids, done.prompt_token_ids + done.token_ids
        rows = reference(self.kind, tokens)[:-1]
        assert done.token_ids == LOGITS[rows[len(prompt) - 1 :]].argmax(1).tolist()
        expected = LOGPROBS[rows, tokens[1:]]
        if done.logprobs is not None:
            np.testing.assert_allclose(done.logprobs, expected[len(prompt) - 1 :], atol=1e-5)
        if done.prompt_logprobs is not None:
            assert done.prompt_logprobs[0] is None
            np.testing.assert_allclose(done.prompt_logprobs[1:], expected[: len(prompt) - 1], atol=1e-5)

    def check_books(self):
        """Each page is in use, cached or free, and the prefix tree has no node that nothing needs."""
        cache, running = self.cache, self._loop.scheduler.running
        nodes = [cache.root]
        for node in nodes:
            nodes += node.children.values()
            assert node is cache.root or node.pages or node.children or node.users
        assert sum(node.users for node in nodes) == len(running)
        for at, pool in enumerate(cache.pools):
            held = [[each.state_slot] if pool is cache.states else each.tables[at] for each in running]
            held = [[page for page in table if page >= 0] for table in held]
            assert pool.users == Counter(page for table in held for page in table)
            peak = pool.group.peak(self.max_context, cache.layout.max_step_tokens)
            assert all(len(table) <= peak for table in held)
            idle = {node.pages[pool] for node in nodes if pool in node.pages} - pool.users.keys()
            assert sorted(idle) == sorted([*pool._cold, *pool._warm])
            assert sorted([*pool.users, *idle, *pool._free]) == list(range(pool.touched))
            assert pool.touched <= pool.group.pages


def random_tokens(rng, count):
    return rng.integers(POISON, size=count).tolist()
