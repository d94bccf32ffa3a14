import copy

import pytest
from integrations import tiny_models as tiny
from integrations.adapter.families import SETTINGS
from models.random_deepseek_v4 import publish_v4
from models.random_models import publish, random_model
from tiers import slow

from terrazzo.bench.throughput.footprint import footprint_of
from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.models.loading import load_model

TABLE, ATTENTION = tiny.VOCABULARY * 192, 2 * 192 * 192 + 2 * 96 * 192


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_step_reads_the_chosen_experts_and_no_embedding_table(tmp_path, is_tied):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size": 64}
    tiny.save_model(tmp_path, "granitemoe", tie_word_embeddings=is_tied, **experts)
    footprint = footprint_of(load_model(Checkpoint(tmp_path)))
    always, expert = 2 * (ATTENTION + 4 * 192) + TABLE, 3 * 64 * 192
    assert (footprint.weights, footprint.table_weights) == (always + 2 * 4 * expert, TABLE)
    assert (footprint.bits_per_weight, footprint.step_bytes) == (16, 2 * (always + 2 * expert))


@slow
@pytest.mark.parametrize("family", sorted(SETTINGS.keys() - {"kimi_k2"}))
def test_every_matrix_of_an_architecture_is_found_once(family, tmp_path):
    if family == "deepseek_v4":
        stock = publish_v4(tmp_path)
    else:
        stock = publish(random_model(family, **copy.deepcopy(SETTINGS[family])), tmp_path, None)
    footprint = footprint_of(load_model(Checkpoint(tmp_path)))
    matrices = {
        name: each.numel() for name, each in stock.named_parameters(remove_duplicate=False) if each.ndim > 1
    }
    assert footprint.weights + footprint.table_weights == sum(matrices.values())
    assert footprint.has_experts == any(".experts." in name for name in matrices)
