"""The fast path: reads a call of a transformers model as a `Batch`, and runs the architecture on it."""

from inspect import signature
from typing import Any, NamedTuple, get_args
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import DynamicCache
from transformers.utils.generic import ModelOutput

import terrazzo as tz
from terrazzo.diagnostics import warn_once
from terrazzo.host.memory import recycling
from terrazzo.host.scopes import PLAIN, current_scope
from terrazzo.integrations.transformers.adapter.guard import (
    RECORDED_OUTPUTS,
    Guard,
    check_stock,
    is_off,
    original_class,
    require,
)
from terrazzo.integrations.transformers.adapter.kv_buffer import MAX_GRAPH_BATCH, Binding, KVBufferPool
from terrazzo.integrations.transformers.adapter.weights import Frequencies, ModuleWeights
from terrazzo.integrations.transformers.saving import to_torch
from terrazzo.models.batch import Batch, Indices
from terrazzo.models.config import Config, Unsupported
from terrazzo.models.registry import ARCHITECTURES, MULTIMODAL, architecture_of

# `generate` passes these down to every layer, and none reads them.
_GENERATE_ARGUMENTS = {"tokenizer", "assistant_tokenizer"}
_MUST_BE_OFF = {"inputs_embeds", "labels", *RECORDED_OUTPUTS}
_INDICES = (torch.int32, torch.int64)


def _matrix(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> Any:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.ndim == 2 and tensor.dtype in dtypes
    return tensor.numpy() if is_plain else None


def _left_padding(given: Any, shape: tuple[int, int]) -> list[int]:
    """Return each sequence's left padding, and require that the attention mask hides nothing else."""
    if given is None:
        return [0] * shape[0]
    mask = _matrix(given, (*_INDICES, torch.bool))
    require(mask is not None and mask.shape == shape, "attention_mask is more than left padding")
    if np.count_nonzero(mask) == mask.size:
        return [0] * shape[0]
    is_seen = mask != 0
    require(not (is_seen[:, :-1] > is_seen[:, 1:]).any(), "attention_mask is more than left padding")
    padding: list[int] = (shape[1] - is_seen.sum(1)).tolist()
    return padding


class _Call(NamedTuple):
    """A call without its padding, in the terms of `Batch.write`. A sequence gives `kept` rows of logits."""

    tokens: Indices
    counts: list[int]
    lengths: list[int]
    positions: Indices
    kept: int


class _Runner:
    """A model's architecture over its modules' weights, with the KV buffers and their graphs."""

    def __init__(self, model: Any) -> None:
        check_stock(model)
        architecture, config = architecture_of(Config(model.config.to_dict(), "its config"))
        weights = ModuleWeights(model)
        self._model, self._dtype = architecture(config, weights), getattr(torch, weights.dtype.name)
        self._frequencies = Frequencies(model.get_decoder(), self._model.needs)
        self._buffers = KVBufferPool(self._model.layer_needs, config.size("kv_lora_rank", 0, least=0))
        # Beside the caches, so that copies and pickles of those stay plain, and none keeps the model alive.
        self._bindings: WeakKeyDictionary[Any, Binding] = WeakKeyDictionary()
        returned = signature(original_class(model).forward).return_annotation
        self._output = next(
            each
            for each in (returned, *get_args(returned))
            if isinstance(each, type) and issubclass(each, ModelOutput)
        )

    def __call__(self, cache: Any, input_ids: Any, mask: Any, position_ids: Any, kept: int) -> Any:
        """Return the model's output, or None for tokens that the model's own `forward` should report."""
        tokens = _matrix(input_ids, _INDICES)
        require(tokens is not None, "input_ids is not a matrix of integers on the CPU")
        if not tokens.size or not 0 <= tokens.min() <= tokens.max() < self._model.vocab_size:
            return None
        self._frequencies.check()
        layers, (sequences, count) = self._buffers.layers_of(cache), tokens.shape
        past = int(layers[0].get_seq_length())
        padding = _left_padding(mask, (sequences, past + count))
        call = self._read(tokens, position_ids, past, padding, min(kept or count, count))

        previous = self._bindings.pop(cache, None)
        binding = self._buffers.bind(layers, past, count, padding, previous)
        # Beam search leaves its buffer after each step, so it would record in a large one for nothing.
        if count == 1 and sequences <= MAX_GRAPH_BATCH and (binding is previous or binding.buffer.is_small):
            logits = self._decode(binding, call)
        else:
            logits = self._run_eagerly(binding, call)
        binding.publish(past + count)
        self._bindings[cache] = binding
        return self._output(logits=logits.view(sequences, call.kept, -1), cache=cache)

    def _read(self, tokens: Indices, position_ids: Any, past: int, padding: list[int], kept: int) -> _Call:
        (sequences, count), columns = tokens.shape, np.arange(past, past + tokens.shape[1])[None]
        require(max(padding) <= past + count - kept, "the call wants logits for its padding")
        positions = columns if position_ids is None else _matrix(position_ids, _INDICES)
        is_plain = positions is not None and positions.shape in ((1, count), tokens.shape)
        require(is_plain, "position_ids is not a matrix of integers, one for each token")
        positions = positions if len(positions) == sequences else positions.repeat(sequences, 0)
        real = columns >= np.array(padding)[:, None] if max(padding) > past else slice(None)
        if self._buffers.is_compressed:  # compressed rows take their positions from the count of tokens
            indices = columns - np.array(padding)[:, None]
            positions = indices if position_ids is None else positions
            require((positions[real] == indices[real]).all(), "position_ids do not count the tokens")
        lengths = [past + count - each for each in padding]
        counts = [min(count, each) for each in lengths]
        return _Call(tokens[real].ravel(), counts, lengths, positions[real].ravel(), kept)

    def _batch(self, binding: Binding, call: _Call) -> Batch:
        B, buffer = len(call.counts), binding.buffer
        sizes = {"sequences": B, "tokens": len(call.tokens), "outputs": B * call.kept}
        return Batch(self._model.needs, buffer.pools, max_length=buffer.layout.capacity, **sizes)  # type: ignore[arg-type]

    def _write(self, batch: Batch, binding: Binding, call: _Call) -> None:
        tokens, counts, lengths, positions, kept = call
        outputs = None if kept == 1 else (np.cumsum(counts)[:, None] + np.arange(-kept, 0)).ravel()
        slots = range(len(counts))
        batch.write(
            tokens, counts, lengths, binding.tables, state_slots=slots, outputs=outputs, positions=positions
        )
        self._frequencies.follow(batch, positions)

    def _run_eagerly(self, binding: Binding, call: _Call) -> torch.Tensor:
        self._write(batch := self._batch(binding, call), binding, call)
        with recycling():
            return to_torch(self._model(batch)).to(self._dtype)

    def _decode(self, binding: Binding, call: _Call) -> torch.Tensor:
        """Run a decode step as the graph of its buffer, which the first such step records."""
        if binding.buffer.recording is None:
            batch, graph = self._batch(binding, call), tz.Graph()
            self._write(batch, binding, call)
            with graph.record():
                logits = to_torch(self._model(batch))
            binding.buffer.recording = batch, graph, logits
        else:
            batch, graph, logits = binding.buffer.recording
            self._write(batch, binding, call)
            graph.replay()
        return logits.to(self._dtype, copy=True)


class _Guarded(NamedTuple):
    """A model's runner, valid while the guard holds. Copies and pickles of the model get () instead."""

    guard: Guard
    runner: _Runner | str  # or why there is none

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tuple, ()


def _check_class(model: Any) -> None:
    model_type, name = model.config.model_type, type(model).__name__
    is_known = model_type in ARCHITECTURES or model_type in MULTIMODAL
    is_causal = name.endswith(("ForCausalLM", "ForConditionalGeneration"))
    require(is_known and is_causal, "there is no whole-model graph for this class")


def _runner_of(model: Any) -> _Runner:
    runner: _Runner | str
    guard, runner = vars(model).get("_terrazzo_runner") or (None, "")
    if guard is None or not guard.holds(model):
        try:
            runner = _Runner(model)
        except ValueError as reason:  # transformers may well run a config that the architecture refuses
            runner = str(reason)
        guard = Guard(model)
        model._terrazzo_runner = _Guarded(guard, runner)
    if isinstance(runner, str):
        raise Unsupported(runner)
    wants_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in guard.parameters)
    require(not wants_gradients, "gradients are wanted")
    return runner


def has_graph(model: Any) -> bool:
    """Whether the model, as it is now, decodes as one graph a step."""
    try:
        _check_class(model)
        return type(model) is not original_class(model) and bool(_runner_of(model))
    except Unsupported:
        return False


def whole_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the model's output from the fast path, or None with a warning. Pickled models name this."""
    try:
        _check_class(model)  # first, since another class's config and arguments may be unlike these
        return _forward(model, *args, **kwargs)
    except Unsupported as reason:
        warn_once("%s runs layer by layer, which is slower: %s", type(model).__name__, reason)
        return None


def _forward(
    model: Any,
    input_ids: Any = None,
    *positional: Any,
    attention_mask: Any = None,
    position_ids: Any = None,
    cache: Any = None,
    use_cache: bool | None = None,
    logits_to_keep: Any = 0,
    return_dict: bool | None = None,
    **others: Any,
) -> Any:
    config = model.config
    if cache is None:
        cache = others.pop("past_key_values", None)  # its older name
    for name, value in others.items():
        if not (value is None or name in _GENERATE_ARGUMENTS or (name in _MUST_BE_OFF and is_off(value))):
            raise Unsupported(f"the call has {name}")
    require(not positional, "the call has positional arguments after input_ids")
    text_config = getattr(config, "text_config", config) if config.sub_configs else config
    require(text_config.use_cache if use_cache is None else use_cache, "use_cache is off")
    require(config.return_dict if return_dict is None else return_dict, "return_dict is off")
    require(type(logits_to_keep) is int and logits_to_keep >= 0, "logits_to_keep is not a count")
    # A stream or a graph would not see the step being written.
    require(current_scope.get() is PLAIN, "a tz.Stream or a tz.Graph is current")
    runner = _runner_of(model)
    cache = DynamicCache(config=config) if cache is None else cache
    return runner(cache, input_ids, attention_mask, position_ids, logits_to_keep)
