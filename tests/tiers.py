"""The slow tests, which `make test` leaves out and `make test-all` runs, and the sample of them in CI."""

import hashlib
import os
import re

import pytest

RUNS_SLOW = os.environ.get("TERRAZZO_TEST_SLOW") == "1"
SAMPLE_SEED = os.environ.get("TERRAZZO_TEST_SAMPLE")
SAMPLE_SIZE = 5
# Parts of the ids of tests that download a model, or that start processes or whole builds.
NEVER_SAMPLED = (
    "tests/bench/operators/test_probes.py",
    "tests/bench/test_engine.py",
    "tests/bench/test_estimates.py::test_our_estimates",
    "tests/bench/test_models.py",
    "tests/bench/throughput/",
    "tests/bundle/",
    "tests/compat/references/",
    "tests/compat/test_aiter_cases.py::test_the_bundle_needs_no_compiler",
    "tests/integrations/distributed/",
    "tests/integrations/test_real_models.py",
    "tests/integrations/tensorflow_device/test_tensorflow.py",
    "tests/models/test_deepseek_v4.py::test_narrow_activations_and_caches",
    "tests/models/test_deepseek_v4.py::test_the_whole_model_on_a_gpu",
    "tests/models/test_deepseek_v4.py::test_the_published_attention_widths",
    "tests/targets/intel/",
    "tests/targets/gpu/test_operators.py",
    "tests/verify/amd/checker/test_aiter.py",
    "tests/verify/amd/checker/test_calls.py::test_clangs_calls",
    "tests/test_gpu_check.py",
    "tests/verify/nvidia/test_cute.py",
    "tests/verify/nvidia/test_nvcc.py",
    "redundant[gfx11",
    "check_clean[gfx11",
    "test_right_numbers[gemm_fp8-gfx11",
    "test_a_process_imports_neither_torch_nor_transformers",
    "test_an_engine_on_a_gpu",
    "test_memory_is_flat_over_mixed_requests",
    "test_many_threads_and_nodes_change_no_bit",
    "test_under_the_emulator",
    "test_every_architecture_streams_and_calibrates",
    "8-ship",
    "test_each_removed_wait_is_flagged_or_was_redundant",
    "test_every_contender_is_correct_or_has_a_reason_not_to_run",
    "test_stepping.py::test_from_the_command_line",
    "test_a_served_process",
    "test_published_tokenizers",
    "test_a_hybrid_with_bfloat16_activations",
    "test_the_engine_resumes_a_conversation_from_its_states",
    "test_a_whole_model_compiles_to_one_graph",
    "test_inductor",
    "test_on_intels_runtime",
    "emulated xpu",
    "test_linear_int8.py::test_every_path",
    "test_a_loaded_model_rounds_in_its_layers_and_in_its_graph",
    "test_the_engine_replays_steps_of_layers_that_share_indices",
    "test_the_operators_keep_their_default_variants",
)

# A case that has one of these chips among its parameters is slow, wherever its list of chips comes from.
SLOW_CHIPS = re.compile(r"\[.*(sm_(80|89|100|120)|gfx(1100|1151|1200)|xpu)")

slow = pytest.mark.slow


def sample(ids, seed):
    """It depends on nothing but its arguments, so every xdist worker draws the same."""
    eligible = [each for each in ids if not any(part in each for part in NEVER_SAMPLED)]
    return sorted(eligible, key=lambda each: hashlib.sha256(f"{seed} {each}".encode()).digest())[:SAMPLE_SIZE]
