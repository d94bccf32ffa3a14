import subprocess
import sys

import pytest
import torch
from integrations import published
from integrations import tiny_models as tiny
from integrations.distributed import groups
from integrations.distributed import rank_programs as programs
from integrations.distributed.groups import PATIENCE, loopback_store, on_ranks
from tiers import slow
from typer.testing import CliRunner

import terrazzo as tz
from terrazzo.cli import app
from terrazzo.integrations.distributed import load_model
from terrazzo.integrations.transformers.quantize import quantize_checkpoint

# As in SmolLM2, there are three groups of heads, and only one place to cut them between blocks.
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 64, "initializer_range": 0.1}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 136}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}


def quantized(factory, model_type, **settings):
    source, output = (
        tiny.save_model(factory.mktemp("source"), model_type, **settings),
        factory.mktemp("modèle fp8"),
    )
    tiny.save_tokenizer(source)
    quantize_checkpoint(source, output, "fp8-block128")
    return output


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return quantized(tmp_path_factory, "llama", tie_word_embeddings=True, **HEADS)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return quantized(tmp_path_factory, "qwen3_moe", **HEADS, **EXPERTS)


def assert_close(actual, expected, limit=2e-5):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.double(), expected.double()
    assert ((actual - expected).norm(dim=-1) <= limit * expected.norm(dim=-1)).all()


def split_like_one_process(count, folder, *options):
    whole = tz.load_model(folder, *options)
    expected, results = (
        programs.answer(whole, tiny.TOKENS),
        on_ranks(count, programs.split_model, folder, *options),
    )
    assert_close(results[0]["logits"], expected)
    assert all(torch.equal(each["logits"], results[0]["logits"]) for each in results)
    return results[0] | {"share": sum(each["bytes"] for each in results) / programs.held_bytes(whole)}


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_two_ranks_give_the_logits_of_one(name, request):
    folder = request.getfixturevalue(name)
    result = split_like_one_process(2, folder)
    assert_close(result["logits"], programs.answer(tiny.reference_model(folder), tiny.TOKENS), 1e-4)
    assert result["share"] < 1.05 and result["schemes"] == {"fp8-block128"} and result["replays"] == 2


@slow
@pytest.mark.parametrize(
    ("count", "model_type", "scheme", "settings", "output"),
    [
        (3, "llama", "fp8-block128", HEADS, None),
        (3, "llama", None, HEADS | {"attention_bias": True, "mlp_bias": True}, "RowParallelLinear"),
        (4, "qwen3", "fp8-block128", {"head_dim": 128}, "RowParallelLinear"),
        (2, "llama", "fp8-block128", {"head_dim": 64, "num_key_value_heads": 1}, "RowParallelLinear"),
        *[
            (2, "qwen2", scheme, HEADS | {"hidden_size": 256, "intermediate_size": 384}, "RowParallelLinear")
            for scheme in tz.formats.SCHEMES
            if scheme != "fp8-block128"
        ],
        (2, "deepseek_v3", "fp8-block128", LATENT, "RowParallelLinear"),
        (2, "deepseek_v3", None, LATENT | {"q_lora_rank": None}, "RowParallelLinear"),
        (2, "qwen2_moe", None, EXPERTS | {"shared_expert_intermediate_size": 136}, "RowParallelLinear"),
        (
            2,
            "granitemoe",
            "fp8-block128",
            {"hidden_size": 256, "num_key_value_heads": 4},
            "RowParallelLinear",
        ),
        (
            2,
            "gpt_oss",
            "mxfp4",
            HEADS | {"intermediate_size": 64, "num_local_experts": 5},
            "RowParallelLinear",
        ),
        (2, "gemma2", None, HEADS, "RowParallelLinear"),
        (2, "olmo2", None, {}, "ColumnParallelLinear"),
        (2, "phi3", "fp8-block128", {}, "ColumnParallelLinear"),
        (2, "opt", None, {"ffn_dim": 200, "word_embed_proj_dim": 192}, None),
        (2, "gpt2", None, {}, None),
    ],
)
def test_other_models(count, model_type, scheme, settings, output, tmp_path):
    result = split_like_one_process(count, tiny.save_model(tmp_path, model_type, **settings), scheme)
    assert result["kinds"].get("model.layers.0.self_attn.o_proj") == output
    assert result["kinds"]["lm_head"] == "ColumnParallelLinear"


def test_each_rank_brings_its_own_prompts_to_split_experts(sparse):
    reference, whole = tiny.reference_model(sparse), programs.held_bytes(tz.load_model(sparse))
    for rank, (logits, held) in enumerate(on_ranks(2, programs.model_with_split_experts, sparse)):
        assert_close(logits, programs.answer(reference, programs.own_prompt(rank), 3 + rank), 1e-4)
        assert held < 0.85 * whole


@slow
def test_tokens_travel_to_their_experts_and_back():
    torch.manual_seed(0)
    stacks = [tz.quantize(torch.randn(6, *shape) / 8, "fp8-block128") for shape in ((272, 192), (192, 136))]
    parts, seeds = [(each.data.view(torch.uint8), each.scale) for each in stacks], range(8)
    w1, w2 = (each.dequantize().double() for each in stacks)
    for rank, results in enumerate(on_ranks(3, programs.travelling_tokens, parts, [0, 2, 3, 6], seeds)):
        for seed, result in zip(seeds, results, strict=True):
            x, weights, ids = programs.expert_case(rank, seed, 6)
            gate, up = torch.einsum("td,tkid->tki", x.double(), w1[ids]).split(136, -1)
            hidden = torch.nn.functional.silu(gate) * up * (weights * (ids >= 0))[..., None]
            assert_close(result, torch.einsum("tki,tkdi->td", hidden, w2[ids]).float())


def test_short_and_long_sums():
    sizes = [0, 5, 100_000]
    for results in on_ranks(3, programs.sums, sizes):
        for size, result in zip(sizes, results, strict=True):
            assert torch.equal(result, torch.arange(size * 2.0).view(2, size) * 6)


def test_mistakes_are_raised_on_every_rank_and_do_no_harm(dense, sparse, tmp_path):
    for logits in on_ranks(2, programs.mistakes, dense, sparse, tmp_path / "absent"):
        assert_close(logits, tz.load_model(dense)(tiny.TOKENS).logits)


def test_a_group_is_needed(dense):
    with pytest.raises(RuntimeError, match="init_process_group"):
        load_model(dense)


def test_a_silent_rank_is_an_error(dense, tmp_path):
    message, _ = on_ranks(2, programs.silence, dense, tmp_path / "given up")
    assert "rank 0 of 2 lost another rank" in message and "Timed out" in message


def as_under_torchrun(count, *arguments):
    with loopback_store() as port:
        return on_ranks(count, programs.command, *arguments, environment=groups.torchrun_environment(port))


def text_of_one_process(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)]).stdout


def test_only_the_first_rank_prints_the_answer(dense):
    arguments = [dense, "w7 w8", "-n", 6, "--temperature", 2, "--rank-timeout", PATIENCE]
    first, second = as_under_torchrun(2, [*arguments, "--seed", 5])
    assert first[:2] == (0, text_of_one_process(*arguments, "--seed", 5)) and second == (0, "", "")
    assert [status for status, *_ in as_under_torchrun(2, arguments)] == [0, 0]


def test_a_dead_rank_is_an_error_on_all_others(dense):
    results = as_under_torchrun(3, [dense, "w7 w8", "-n", 9, "--rank-timeout", 2 * PATIENCE], 14)
    assert results[1] is None and results[0][1].startswith(" w")
    for rank in (0, 2):
        status, _, error = results[rank]
        *warnings, last = error.splitlines()
        assert status == 2 and last.startswith(f"Error: rank {rank} of 3 lost")
        assert all("whole on every rank" in each for each in warnings)


@slow
def test_torchrun(dense):
    arguments = [str(dense), "w7 w8", "-n", "6"]
    command = [
        sys.executable,
        groups.__file__,
        "--nproc-per-node",
        "2",
        "-m",
        "terrazzo",
        "generate",
        *arguments,
    ]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (finished.returncode, finished.stdout) == (0, text_of_one_process(*arguments)), finished.stderr


@slow
def test_reordered_columns_and_a_quantised_embedding(tmp_path):
    published.save_aligned(tmp_path, vocab_size=72)
    values = published.to_format(tmp_path, "gptq-reordered", "_proj|lm_head")
    key = "model.embed_tokens.weight"
    values[key] = published.to_format(tmp_path, "gptq-asymmetric", key, desc_act=True)[key]
    expected = programs.answer(published.stock_model(tmp_path, values), tiny.TOKENS)
    for result in on_ranks(2, programs.split_model, tmp_path):
        assert_close(result["logits"], expected)
        assert result["kinds"] == {
            "model.embed_tokens": "VocabParallelEmbedding",
            "lm_head": "ColumnParallelLinear",
        }


@slow
def test_ranks_round_to_int8_as_one_process_does(tmp_path):
    """Every expert is chosen, and there is one layer, so that few roundings can go the other way."""
    settings = {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "num_hidden_layers": 1,
    }
    folder = tiny.save_model(tmp_path, "qwen3_moe", **HEADS, **settings)
    exact, rounded = (
        tz.load_model(folder, "mxfp4", precision=each)(tiny.TOKENS).logits for each in ("exact", "int8")
    )
    for logits in on_ranks(2, programs.int8_logits, folder)[0]:
        assert (logits - rounded).norm() <= 0.2 * (exact - rounded).norm() + 2e-5 * exact.norm()
