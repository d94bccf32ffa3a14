"""Every way of calling a model is either replayed rightly, or left to its layers."""

import copy
import ctypes
import gc
import io
import logging
import mmap
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from integrations.adapter.model_pairs import (
    PROMPTS,
    assert_close,
    counting_replays,
    generated,
    model_pair,
    replays_in_same_generation,
)
from interrupting import interrupts
from tiers import slow
from torch import nn
from torch.nn.utils import parametrize
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig
from transformers.models.llama import modeling_llama

import terrazzo as tz
from terrazzo.integrations.torch import RMSNorm
from terrazzo.integrations.transformers.adapter import kv_buffer


@pytest.fixture
def pair():
    return model_pair()


@pytest.mark.parametrize(
    ("options", "replays"),
    [
        ({"do_sample": True, "top_k": 20, "num_return_sequences": 3}, 5),
        ({"repetition_penalty": 1.5}, 5),
        ({"tokenizer": object()}, 5),
        ({"prefill_chunk_size": 3}, 6),
        ({"num_beams": 3}, 5),
        ({"use_cache": False}, 0),
        ({"cache_implementation": "static"}, 0),
        ({"output_hidden_states": True}, 0),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 1]])}, 0),
        ({"position_ids": torch.tensor([[0, 1, 2, 3, 4, 5, 900], [5, 4, 3, 2, 1, 0, 0]])}, 5),
    ],
)
def test_options_of_generate(pair, caplog, options, replays):
    assert replays_in_same_generation(*pair, **options) == replays
    assert caplog.text.count("runs layer by layer") == (replays == 0)
    assert replays_in_same_generation(*pair) == 5


def test_speculation_crops_the_cache(pair):
    prompt = PROMPTS[:1].repeat(1, 3)
    actual, expected = (generated(each, prompt, 12, prompt_lookup_num_tokens=3) for each in pair)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize(("kept_bytes", "replays"), [(1 << 20, 29), (0, 27)])
def test_the_cache_grows(pair, monkeypatch, kept_bytes, replays):
    monkeypatch.setattr(kv_buffer, "_MIN_CAPACITY", 4)
    monkeypatch.setattr(kv_buffer, "_KEPT_BYTES", kept_bytes)
    # It moves at 16 and 32 tokens. A large buffer records only if it lasts for a second step.
    assert replays_in_same_generation(*pair, count=30) == replays


def test_memory_is_reused_only_when_no_view_of_it_is_left(pair):
    ours, stock = pair
    first = generated(ours)
    address, view = first.cache.layers[0].keys.data_ptr(), first.cache.layers[1].values[1, 0].numpy()
    before, logits = view.copy(), torch.stack(first.logits)
    del first
    assert generated(ours, PROMPTS.flip(1)).cache.layers[0].keys.data_ptr() != address
    assert (view == before).all()
    del view
    longer = generated(ours, PROMPTS.repeat(1, 3))
    assert longer.cache.layers[0].keys.data_ptr() == address
    for layer in longer.cache.layers:
        layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)
    del longer, layer
    assert torch.equal(torch.stack(generated(ours).logits), logits)
    assert replays_in_same_generation(ours, stock, attention_mask=(PROMPTS.cumsum(1) > 16).long()) == 5


@pytest.mark.parametrize("seed", range(4))
def test_caches_that_take_turns_at_random(pair, monkeypatch, seed):
    monkeypatch.setattr(kv_buffer, "_MIN_CAPACITY", 8)

    def steps(model):
        draw, caches, logits = random.Random(seed), [DynamicCache() for _ in range(3)], []
        for _ in range(40):
            at, action = draw.randrange(3), draw.randrange(8)
            if action == 0:
                caches[at] = DynamicCache()
            elif action == 1:
                caches[at] = copy.deepcopy(caches[at - 1])
            elif action == 2 and caches[at].get_seq_length() > 2:
                caches[at].crop(-2)
            elif action == 3:
                caches[at].reorder_cache(torch.tensor([1, 0]))
            tokens = (PROMPTS[:, : draw.choice([1, 1, 1, 3])] + draw.randrange(67)) % 67
            logits.append(model(tokens, cache=caches[at]).logits)
        return torch.cat(logits, 1)

    assert_close(*map(steps, pair))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_name_of_the_cache(pair):
    with counting_replays() as replays:
        logits = [model(PROMPTS[:, :1], past_key_values=model(PROMPTS).cache).logits for model in pair]
    assert_close(*logits)
    assert replays.call_count == 1


def test_frequencies_that_change_in_place_take_effect(pair):
    for model in pair:
        generated(model)
        model.model.rotary_emb.inv_freq.data.mul_(0.5)
    assert replays_in_same_generation(*pair) == 5


def test_on_a_stream(pair):
    ours, stock = pair
    with tz.Stream():
        assert replays_in_same_generation(ours, stock, count=3) == 0


def test_a_conversation_goes_on_from_its_cache_in_any_mode(pair):
    def talk(model):
        with torch.inference_mode():
            first = generated(model, cache=DynamicCache())
        longer = torch.cat([first.sequences, PROMPTS[:, :3]], 1)
        copied = generated(model, longer, cache=copy.deepcopy(first.cache))
        return torch.stack([*copied.logits, *generated(model, longer, cache=first.cache).logits])

    assert_close(*map(talk, pair))


def test_a_cache_may_be_edited_between_steps(pair):
    def steps(model):
        cache, token, logits = model(PROMPTS).cache, PROMPTS[:, :1], []
        for edit in (
            lambda: cache.layers[1].values.mul_(2),
            lambda: cache.crop(-3),
            lambda: cache.reorder_cache(torch.tensor([1, 1])),
            lambda: setattr(cache.layers[1], "keys", -cache.layers[1].keys),
            lambda: model(token, cache=cache, output_hidden_states=True),
            lambda: cache.layers[0].keys.share_memory_(),
            cache.reset,
        ):
            logits += [model(token + step, cache=cache).logits for step in range(3)]
            kept = cache.layers[0].keys
            before = kept.clone()
            edit()
            logits.append(model(token, cache=cache).logits)
            assert torch.equal(kept, before)
        return torch.stack(logits)

    assert_close(*map(steps, pair))


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.gain = base, nn.Parameter(torch.tensor(1.5), requires_grad=False)

    def forward(self, x):
        return self.base(x) * self.gain


def _wrap(layer):
    layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj).eval()


def _assign_weight(layer):
    up, gate = layer.mlp.up_proj, layer.mlp.gate_proj
    up.weight, gate.weight = gate.weight, up.weight


def _assign_data(layer):
    layer.input_layernorm.weight.data = layer.input_layernorm.weight.flip(0)


def _replace_norm(layer):
    layer.input_layernorm = RMSNorm(160, eps=0.5).eval()


CHANGES = {
    "wrapper": _wrap,
    "weight": _assign_weight,
    "data": _assign_data,
    "contents": lambda layer: layer.input_layernorm.weight.data.mul_(2),
    "attribute": lambda layer: setattr(layer.self_attn, "scaling", 0.5),
    "norm": _replace_norm,
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh().eval()),
    "forward": lambda layer: setattr(layer.mlp, "forward", torch.sin),
    "hook": lambda layer: layer.mlp.act_fn.register_forward_hook(lambda module, inputs, output: -output),
    "pre-hook": lambda layer: layer.mlp.up_proj.register_forward_pre_hook(lambda module, x: 2 * x[0]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_two_steps_takes_effect(pair, change):
    def steps(model):
        cache = generated(model).cache
        change(model.model.layers[1])
        return torch.stack([model(PROMPTS[:, step, None], cache=cache).logits for step in range(3)])

    assert_close(*map(steps, pair))


@pytest.mark.parametrize(
    ("owner", "name"), [(modeling_llama.LlamaRMSNorm, "forward"), (modeling_llama, "rotate_half")]
)
def test_a_patch_of_transformers_takes_effect(pair, owner, name):
    generated(pair[0])
    original = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *arguments: -original(*arguments)):
        assert replays_in_same_generation(*pair) == 0


def test_a_setting_that_the_modules_have_already_read_is_ignored(pair):
    for model in pair:
        model.config.pad_token_id, model.config.max_position_embeddings = 5, 64
        model.config.rope_parameters["rope_theta"] = 50.0
    assert replays_in_same_generation(*pair) == 5
    for model in pair:
        model.config.rms_norm_eps = 0.5
    assert replays_in_same_generation(*pair) == 0


def test_a_parametrised_output_layer_is_computed_at_each_step(pair):
    for model in pair:
        parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())
    assert replays_in_same_generation(pair[0].eval(), pair[1]) == 0


def test_a_model_that_an_older_version_pickled_replays(pair):
    """Its norms had fast paths of their own, and its attention had Terrazzo's name."""
    from terrazzo.integrations.transformers.running import fast_path

    class OldNorm:
        def __reduce__(self):
            return fast_path._new_instance, (type(norm), fast_path._norm), norm.__getstate__()

    ours, stock = pair
    norm, ours.model._modules["norm"] = ours.model.norm, OldNorm()
    ours.config._attn_implementation = "terrazzo"
    del ours._terrazzo_replaces
    twin = pickle.loads(pickle.dumps(ours))
    assert replays_in_same_generation(twin, stock) == 5
    assert replays_in_same_generation(twin, stock, use_cache=False) == 0


def test_it_says_why_it_runs_layer_by_layer(pair, caplog):
    ours, stock = pair
    handle = ours.lm_head.register_forward_hook(lambda *arguments: None)
    assert replays_in_same_generation(ours, stock) == 0
    assert [(each.levelno, each.message) for each in caplog.records] == [
        (logging.WARNING, "LlamaForCausalLM runs layer by layer, which is slower: lm_head has a hook")
    ]
    handle.remove()
    assert replays_in_same_generation(ours, stock) == 5


def test_another_family_and_autocast_are_not_slow_in_silence(pair, caplog):
    assert replays_in_same_generation(*model_pair("olmo2"), count=3) == 0
    with torch.autocast("cpu"):
        generated(pair[0], count=3)
    unknown, autocast = caplog.messages
    assert "no whole-model graph for this class" in unknown and "under autocast" in autocast


def test_continuous_batching(pair):
    ours, stock = pair
    sizes = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    settings = GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    results = ours.generate_batch(PROMPTS.tolist(), settings, sizes).values()
    actual = {tuple(each.prompt_ids): each.generated_tokens for each in results}
    expected = generated(stock, count=4).sequences[:, -4:].tolist()
    assert [actual[tuple(prompt)] for prompt in PROMPTS.tolist()] == expected
    assert replays_in_same_generation(ours, stock) == 5


def test_an_interrupt_anywhere_in_a_step_changes_no_later_result():
    ours, _ = model_pair(num_hidden_layers=1)

    def step(position, cache=None):
        return ours(PROMPTS[:1, :1], position_ids=torch.tensor([[position]]), cache=cache)

    def two_steps():
        return step(9, step(8).cache).logits

    expected = two_steps()
    for interrupt in interrupts(
        lambda: step(500), lambda code: "adapter" in Path(code.co_filename).parts[-2:]
    ):
        interrupt.__traceback__ = None  # so that the same memory and graph serve again
        assert torch.equal(two_steps(), expected)


@pytest.mark.parametrize(("sequences", "replays"), [(10, 5), (66, 0)])
def test_large_batches(pair, caplog, sequences, replays):
    prompts = torch.randint(1, 67, (sequences, 29), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(29) >= torch.arange(sequences)[:, None] % 5).long()
    assert replays_in_same_generation(*pair, prompts, attention_mask=mask) == replays
    assert not caplog.messages


@pytest.mark.skipif(sys.platform != "linux" or mmap.PAGESIZE != 4096, reason="counts pages with mincore")
def test_the_cache_of_many_short_prompts_takes_the_memory_that_it_fills(pair):
    layers = generated(pair[0], PROMPTS.repeat(100, 1), 2).cache.layers
    memory = layers[0].keys.untyped_storage()
    resident = ctypes.create_string_buffer(memory.nbytes() // mmap.PAGESIZE)
    assert (
        ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, (memory.data_ptr(), memory.nbytes())), resident) == 0
    )
    filled = sum(each.keys.nbytes + each.values.nbytes for each in layers)
    assert sum(byte & 1 for byte in resident.raw) * mmap.PAGESIZE == filled


def test_other_arguments_of_forward(pair):
    ours, stock = pair
    packed = torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)
    for options in (
        {"logits_to_keep": 3},
        {"logits_to_keep": 9},
        {"logits_to_keep": torch.tensor([1, 4])},
        {"labels": PROMPTS},
        {"is_causal": False},
        {"position_ids": packed, "use_cache": False},
        {"position_ids": packed[:1]},
        {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0, 0]] * 2)},
        {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 1], [0] * 7])},
    ):
        actual, expected = ours(PROMPTS, **options), stock(PROMPTS, **options)
        assert actual.keys() == expected.keys()
        assert_close(actual.logits, expected.logits)
    assert isinstance(ours(PROMPTS, return_dict=False), tuple)
    for token in (-1, 67):
        with pytest.raises(IndexError):
            ours(torch.tensor([[token]]))


def test_eager_attention_gives_its_weights(pair):
    for model in pair:
        model.set_attn_implementation("eager")
    assert_close(*(torch.stack(model(PROMPTS, output_attentions=True).attentions) for model in pair))


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=slow)])
def test_gradients_reach_an_adapter_and_a_norm(family):
    def gradients(model):
        first = model.model.layers[0]
        first.input_layernorm.requires_grad_(True)
        assert model(PROMPTS).logits.requires_grad
        _wrap(first)
        wanted = first.self_attn.q_proj.gain.requires_grad_(True), first.input_layernorm.weight
        return torch.hstack(torch.autograd.grad(model(PROMPTS, labels=PROMPTS).loss, wanted))

    assert_close(*map(gradients, model_pair(family)))


def test_threads_generate_at_once(pair):
    ours, stock = pair
    prompts = [PROMPTS[:1], PROMPTS[1:], PROMPTS]
    with ThreadPoolExecutor(3) as pool:
        for prompt, result in zip(
            prompts, pool.map(lambda each: generated(ours, each), prompts), strict=True
        ):
            assert_close(torch.stack(result.logits), torch.stack(generated(stock, prompt).logits))


def test_copies_and_pickles_replay_too(pair):
    ours, stock = pair
    generated(ours)
    torch.save(ours, file := io.BytesIO())
    for twin in copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        ours.model.norm.weight.zero_()
        assert isinstance(twin, type(stock))
        assert replays_in_same_generation(twin, stock) == 5


def test_a_model_is_freed_without_the_collector_though_its_cache_lives():
    ours, _ = model_pair()
    gc.collect()
    gc.disable()
    try:
        cache = generated(ours).cache
        weight = weakref.ref(ours.model.layers[0].mlp.up_proj)
        del ours
        assert weight() is None and cache.get_seq_length() == 12
    finally:
        gc.enable()


def test_a_step_is_one_graph_of_few_launches(pair):
    with (
        mock.patch.object(tz.Graph, "replay", autospec=True, side_effect=tz.Graph.replay) as replays,
        mock.patch.object(tz, "Graph", wraps=tz.Graph) as graphs,
    ):
        for _ in range(2):
            generated(pair[0], PROMPTS[:1], 20)
    assert (graphs.call_count, replays.call_count) == (1, 18 + 19)
    # The embedding, a norm and the output; then in each layer, two norms and seven more.
    assert len(replays.call_args.args[0]) == 3 + 2 * 9
