from itertools import product
from types import SimpleNamespace

import pytest
from integrations import tiny_models as tiny

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.formats import get_scheme
from terrazzo.integrations.distributed.cuts import partition, shard_granularity
from terrazzo.integrations.distributed.plan import Plan
from terrazzo.integrations.transformers.load import apply_scheme
from terrazzo.integrations.transformers.skeleton import build_skeleton


@pytest.mark.parametrize(
    ("model_type", "settings", "scheme", "messages"),
    [
        ("llama", {}, None, []),
        (
            "llama",
            {"head_dim": 16},
            "fp8-block128",
            ["model.layers.*.self_attn: whole on every rank, with too"],
        ),
        (
            "phi3",
            {},
            None,
            ["qkv_proj, model.layers.*.mlp.gate_up_proj, model.layers.*.mlp.down_proj: gathered"],
        ),
        ("gpt2", {}, None, ["whole on every rank, since a Conv1D cannot be split"]),
        ("bloom", {"slow_but_exact": True}, None, ["since the model's code reads the weight", "gathered"]),
    ],
)
def test_what_is_not_split_well_is_named(tmp_path, caplog, model_type, settings, scheme, messages):
    skeleton = build_skeleton(Checkpoint(tiny.save_model(tmp_path, model_type, **settings)))
    if scheme:
        apply_scheme(skeleton, get_scheme(scheme))
    caplog.clear()
    Plan(skeleton, SimpleNamespace(rank=0, count=2)).split_tensors()
    assert len(caplog.messages) == len(messages)
    assert all(message in caplog.text for message in messages)


def test_runs_cover_the_axis_in_whole_blocks_and_are_even():
    for size, unit, count in product([*range(1, 40), 256, 331, 576, 1536], [1, 2, 16, 128], range(1, 10)):
        runs = partition(size, unit, count)
        assert (runs is None) == (size <= unit * (count - 1))
        if runs is not None:
            assert [index for run in runs for index in run] == list(range(size))
            assert len(runs) == count and all(len(run) and run.start % unit == 0 for run in runs)
            assert max(map(len, runs)) - min(map(len, runs)) <= unit


def test_a_unit_fills_whole_blocks_of_every_matrix():
    assert shard_granularity([(192, 128), (64, 128)]) == 2
    assert shard_granularity([(192, 128), (256, 128), (128, 1)]) == 2
    assert shard_granularity([(48, 32), (1, 128)]) == 128
