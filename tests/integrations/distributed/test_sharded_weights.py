"""The engine's cuts, and the message of a step, without any processes."""

from array import array
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from integrations.adapter.families import EXPERTS, HYBRID
from models.random_models import random_model

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.engine.cache_layout import CacheLayout, Group
from terrazzo.engine.runner import Step
from terrazzo.integrations.distributed.lockstep import pack, unpack
from terrazzo.integrations.distributed.sharded_weights import ShardedWeights
from terrazzo.models import stored
from terrazzo.models.loading import load_model

LAYER = "model.layers.0."


@pytest.fixture
def cut(tmp_path, monkeypatch):
    """Each rank's model, and the indices that it keeps of each tensor's cut axis. No matrix is read."""

    def blanks(checkpoint, wanted):
        return {name: np.zeros(each.weight.shape_of(each.shard)) for name, each in wanted.items()}

    def load(rank, count, scheme, parallel):
        made = []

        def weights(*arguments):
            ranks = SimpleNamespace(rank=rank, count=count, all_gather_columns=print)
            made.append(ShardedWeights(*arguments, ranks=ranks, parallel=parallel))
            return made[0]

        model = load_model(Checkpoint(tmp_path), scheme=scheme, weights=weights)
        shards = {key.removeprefix(LAYER): shard for key, shard in made[0].cuts.shards.items()}
        return model, {key: [*next(filter(None, shard))] for key, shard in shards.items()}

    def cut(count, model_type, scheme=None, parallel="tensor", **settings):
        random_model(model_type, **settings).save_pretrained(tmp_path)
        return zip(
            *map(partial(load, count=count, scheme=scheme, parallel=parallel), range(count)), strict=True
        )

    monkeypatch.setattr(stored, "mapped_weights", blanks)
    return cut


def test_cuts_fall_between_the_blocks_that_quantising_will_make(cut):
    _, kept = cut(
        2, "llama", "fp8-block128", num_attention_heads=6, num_key_value_heads=3, head_dim=64, hidden_size=192
    )
    for name, middle, end in [
        ("self_attn.q_proj.weight", 256, 384),
        ("self_attn.v_proj.weight", 128, 192),
        ("self_attn.o_proj.weight", 256, 384),
        ("mlp.up_proj.weight", 128, 136),
        ("mlp.down_proj.weight", 128, 136),
        ("lm_head.weight", 33, 67),
    ]:
        assert [each[name] for each in kept] == [[range(middle)], [range(middle, end)]]


def test_ranks_share_a_kv_head_and_only_the_first_adds_the_output_bias(cut):
    models, kept = cut(4, "llama", attention_bias=True)
    for rank, (model, own) in enumerate(zip(models, kept, strict=True)):
        assert own["self_attn.q_proj.bias"] == [range(32 * rank, 32 * rank + 32)]
        assert own["self_attn.k_proj.weight"] == [range(rank // 2 * 32, rank // 2 * 32 + 32)]
        attention = model.layers[0].mixer
        assert attention.keys.shape == (1, 32) and (attention.output.bias is None) == (rank > 0)


def test_each_section_of_a_fused_weight_is_cut(cut):
    _, (_, second) = cut(2, "qwen3_5_text", **HYBRID)
    sections = [range(32, 64), range(96, 128), range(176, 224)]
    assert second["linear_attn.in_proj_qkv.weight"] == second["linear_attn.conv1d.weight"] == sections
    assert second["linear_attn.A_log"] == [range(2, 4)]


def test_a_part_with_too_few_blocks_stays_whole_and_is_named(cut, caplog):
    _, kept = cut(2, "qwen3", "fp8-block128")
    assert not any("self_attn" in key for own in kept for key in own)
    (message,) = (each for each in caplog.messages if "whole" in each)
    assert message.startswith("model.layers.*.self_attn: whole on every rank, with too few")


def test_expert_parallelism_cuts_only_experts(cut):
    _, kept = cut(3, "qwen3_moe", parallel="expert", **EXPERTS)
    assert all(".experts." in key for own in kept for key in own)
    assert [own["mlp.experts.down_proj"] for own in kept] == [[range(2)], [range(2, 5)], [range(5, 8)]]
    with pytest.raises(ValueError, match="fewer experts than there are ranks, 9"):
        cut(9, "qwen3_moe", parallel="expert", **EXPERTS)


def test_a_step_survives_its_message():
    ints = partial(array, "i")
    layout = CacheLayout((Group({}, 8, 16), Group({}, None, 16), Group({})), 64, 2, 8)
    tables = {8: [ints([-1, 4]), ints([2])], None: [ints([0, 7]), ints([3])]}
    step = Step(ints([5, 6, 7]), [1, 2], [17, 2], tables, [1, 0], [0, 1, 2], [1, 2])
    for copies in (ints(), ints([2, 0, 1])):
        assert unpack(pack(copies, step), layout) == (copies, step)
