"""What the ranks of an engine do in the tests. Each function that runs on one takes its rank first."""

import os
import signal
from unittest import mock

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.integrations.distributed import Engine, RankError
from terrazzo.integrations.distributed.ranks import Ranks

_draw = np.random.default_rng(0)
PROMPTS = [_draw.integers(1, 67, size).tolist() for size in (70, 3, 21)]


def answers(engine):
    """Ragged, chunked prompts with their scores; then a second turn, which is sampled inside the graph."""
    with mock.patch.object(tz.Graph, "replay", autospec=True, side_effect=tz.Graph.replay) as replay:
        first = engine.generate(PROMPTS, 6, logprobs=True, prompt_logprobs=True)
        turn = [*PROMPTS[0], *first[0].token_ids, 5, 9]
        second = engine.generate([turn, turn[:-1]], 6, temperature=1, seed=3)
    return {
        "tokens": [each.token_ids for each in first + second],
        "logprobs": [value for each in first for value in each.prompt_logprobs[1:] + each.logprobs],
        "cached": [each.cached_tokens for each in second],
        "replays": replay.call_count,
    }


def crowded(engine):
    """More tokens than the cache holds."""
    done = engine.generate([each[:20] for each in PROMPTS] * 2, 40, logprobs=True)
    return {
        "tokens": [each.token_ids for each in done],
        "logprobs": [value for each in done for value in each.logprobs],
        "preemptions": engine.stats().preemptions,
    }


def on_engines(rank, cases):
    """For each case, rank 0's results and the number of sums, or another rank's number of sums."""
    results = []
    for work, folder, options in cases:
        with (
            mock.patch.object(Ranks, "all_reduce", autospec=True, side_effect=Ranks.all_reduce) as total,
            Engine(folder, **options) as engine,
        ):
            result = work(engine) if rank == 0 else engine.follow() or {}
        results.append(result | {"sums": total.call_count, "steps": engine.stats().steps})
    return results


def mistakes(rank, folder, other, missing):
    with pytest.raises(RankError if rank == 0 else OSError, match=missing.name):
        Engine(missing if rank else folder)
    with pytest.raises(RankError if rank == 0 else ValueError, match="needs a KV cache of"):
        Engine(folder, kv_cache_bytes=1 if rank else None)
    for name, options, message in [
        (other if rank else folder, {}, "checkpoint is .* on rank 0, but"),
        (folder, {"dtype": "float16" if rank else "float32"}, "dtype is .*32 on rank 0, but .*16 on rank 1"),
        (folder, {"max_step_tokens": 64 + rank}, "max_step_tokens is 64 on rank 0, but 65"),
        (folder, {"kv_cache_dtype": "fp8" if rank else None}, "kv_cache_dtype is float32 on rank 0"),
        (folder, {"parallel": "expert"}, "has no experts"),
        (folder, {"parallel": "pipeline"}, "parallel is 'pipeline'"),
        (folder, {"device": "cuda:0"}, "runs only on CPUs"),
    ]:
        with pytest.raises(ValueError, match=message):
            Engine(name, **options)

    with Engine(folder, max_context=64 if rank else None) as engine:
        if rank:
            with pytest.raises(RuntimeError, match="only rank 0 takes requests"):
                engine.generate([[1]])
            return engine.follow()
        assert engine.max_context == 64
        with pytest.raises(ValueError, match="67"):
            engine.generate([[67]])
        with _at_sum(7, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPTS[1:], 6)
        tokens = [each.token_ids for each in engine.generate(PROMPTS[1:], 6)]
    with pytest.raises(RankError, match="closed"):
        engine.generate([[1]])
    return tokens


def _at_sum(number, action):
    """Have this rank take an action in the middle of a step."""
    total, calls = Ranks.all_reduce, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return total(*arguments)

    return mock.patch.object(Ranks, "all_reduce", counted)


def _fail():
    raise MemoryError("no room")


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def with_a_failure(rank, folder, culprit, is_fatal):
    """The tokens that rank 0 got before the failure, and each rank's error."""
    tokens = []
    with (
        _at_sum(28 if rank == culprit else 0, _die if is_fatal else _fail),
        pytest.raises(RankError) as raised,
    ):
        engine = Engine(folder)
        for update in engine.follow() if rank else engine.stream(PROMPTS[1]):
            tokens.append(update.token_id)
    with pytest.raises(RankError):
        engine.follow() if rank else engine.generate(PROMPTS)
    with pytest.raises(RankError):
        engine.close()
    return tokens, str(raised.value)
