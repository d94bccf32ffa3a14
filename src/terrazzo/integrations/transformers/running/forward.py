"""The fast path of a whole model: decides whether the decoder can serve a call, and runs it if so."""

import sys
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as every_module
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from terrazzo.diagnostics import warn_once
from terrazzo.host.memory import recycling
from terrazzo.host.scopes import PLAIN, current_scope
from terrazzo.integrations.transformers.running.decoder import (
    RECORDED_OUTPUTS,
    Decoder,
    Indices,
    Unsupported,
    family_of,
    is_static,
    require,
)
from terrazzo.integrations.transformers.running.fast_path import GENERATE_ARGUMENTS, is_off, original_class
from terrazzo.integrations.transformers.running.kv_buffer import (
    MAX_GRAPH_BATCH,
    CacheBinding,
    KVBuffer,
    KVBufferPool,
    layers_of,
)

_MUST_BE_OFF = {"inputs_embeds", "labels", *RECORDED_OUTPUTS}
_INDICES = (torch.int32, torch.int64)


class _Call(NamedTuple):
    tokens: Indices
    positions: Indices
    past: int
    padding: Indices | int


def _matrix(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> Any:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.ndim == 2 and tensor.dtype in dtypes
    return tensor.numpy() if is_plain else None


def _left_padding(given: Any, shape: tuple[int, int]) -> Indices | int | None:
    """Return each sequence's left padding, or None if the attention mask hides anything else."""
    if given is None:
        return 0
    mask = _matrix(given, (*_INDICES, torch.bool))
    if mask is None or mask.shape != shape:
        return None
    if np.count_nonzero(mask) == mask.size:
        return 0
    is_seen = mask != 0
    return None if (is_seen[:, :-1] > is_seen[:, 1:]).any() else shape[1] - is_seen.sum(1)


def _read_call(decoder: Decoder, input_ids: Any, mask: Any, position_ids: Any, past: int) -> _Call | None:
    """Parse a call. None leaves it to the model's `forward`, which reports bad tokens and prefills MLA."""
    tokens = _matrix(input_ids, _INDICES)
    require(tokens is not None, "input_ids is not a matrix of integers on the CPU")
    if not tokens.size or not 0 <= tokens.min() <= tokens.max() < decoder.embedding.num_embeddings:
        return None
    sequences, count = tokens.shape
    positions = (
        np.arange(past, past + count)[None] if position_ids is None else _matrix(position_ids, _INDICES)
    )
    padding = _left_padding(mask, (sequences, past + count))
    if padding is None:
        raise Unsupported("attention_mask is more than left padding")
    is_plain = positions is not None and positions.shape in ((1, count), tokens.shape)
    require(is_plain, "position_ids is not a matrix of integers, one for each token")
    if count > 1 and not decoder.attention.supports_prefill:
        return None
    positions = positions if len(positions) == sequences else positions.repeat(sequences, 0)
    return _Call(tokens, positions.astype(np.int64), past, padding)


class _Runner:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._buffers = decoder, KVBufferPool(decoder)
        # Beside the caches, so that copies and pickles of those stay plain, and none keeps the model alive.
        self._bindings: WeakKeyDictionary[Any, CacheBinding] = WeakKeyDictionary()

    def logits(self, cache: Any, inputs: tuple[Any, Any, Any], kept: int) -> torch.Tensor | None:
        decoder = self._decoder
        if (layers := layers_of(cache, len(decoder.layers))) is None:
            raise Unsupported(f"its {type(cache).__name__} is not a plain DynamicCache")
        binding = self._bindings.get(cache)
        if binding is not None and not binding.backs(layers):
            del self._bindings[cache]
            binding = None
        call = _read_call(decoder, *inputs, layers[0].get_seq_length() if binding is None else binding.length)
        if call is None:
            return None
        sequences, count = call.tokens.shape
        length, is_reused = call.past + count, True
        if binding is None or not binding.fits(sequences, length):
            binding = CacheBinding(decoder, *self._buffers.lend(sequences, length))
            require(binding.copy_from(layers, call.past), "the cache's tensors have another shape or type")
            is_reused = binding.buffer.is_small  # beam search leaves a large one after each step
        if count == 1 and is_reused and sequences <= MAX_GRAPH_BATCH:
            logits = binding.buffer.decode(*call)
        else:
            logits = self._run_eagerly(binding.buffer, call, kept)
        binding.publish(layers, length)
        self._bindings[cache] = binding
        return logits if decoder.logits_divisor == 1 else logits.div_(decoder.logits_divisor)

    def _run_eagerly(self, buffer: KVBuffer, call: _Call, kept: int) -> torch.Tensor:
        decoder = self._decoder
        step = decoder.new_step(*call.tokens.shape)
        step.write(call.tokens, call.past, call.padding)
        step.angles = *decoder.angles(torch.from_numpy(call.positions)), step.rows
        decoder.attention.prepare(step, buffer.capacity)
        with recycling():
            hidden_states = decoder.hidden_states(step, buffer.tensor, kept)
        return decoder.unscaled_logits(hidden_states)


class Guard:
    """Detects a changed attribute, child, weight, hook or setting, but not changes to a tensor's contents.

    A guard holds no reference to its model, which can therefore hold the guard without a cycle.
    """

    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._modules: list[nn.Module] = list(model.modules())[1:]
        self._kinds = list(map(type, self._modules))
        self._tables: list[Any] = [
            model._modules,
            vars(model.config),
            vars(sys.modules[type(model).__module__]),
            every_module._global_forward_hooks,
            every_module._global_forward_pre_hooks,
            *map(vars, {original_class(each) for each in (model, *self._modules)}),
        ]
        for each in self._modules:
            self._tables += each._forward_hooks, each._forward_pre_hooks
        for each in filter(is_static, self._modules):
            tables = vars(each), each._modules, each._parameters, each._buffers, vars(each).get("options")
            self._tables += [table for table in tables if isinstance(table, dict) and table]
        self._copies = [dict(each) for each in self._tables]
        self.parameters = list(model.parameters())
        self._tensors = [*self.parameters, *model.buffers()]
        # Holding the memory keeps its address from coming round again.
        self._memory = [each.detach() for each in self._tensors]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def holds(self, model: Any) -> bool:
        try:
            return (
                model.config is self._config
                and self._tables == self._copies
                and list(map(type, self._modules)) == self._kinds
                and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
            )
        except (RuntimeError, ValueError):  # two tensors were compared, so one has replaced the other
            return False


class _Guarded(NamedTuple):
    """A model's runner, valid while the guard holds. Copies and pickles of the model get () instead."""

    guard: Guard
    runner: _Runner | str  # or why there is none

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tuple, ()


def _runner_of(model: Any) -> _Runner:
    runner: _Runner | str
    guard, runner = vars(model).get("_terrazzo_runner") or (None, "")
    if guard is None or not guard.holds(model):
        try:
            runner = _Runner(Decoder(model))
        except Unsupported as reason:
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
    if type(model) is original_class(model) or family_of(model) is None:
        return False
    try:
        _runner_of(model)
    except Unsupported:
        return False
    return True


def whole_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the model's output from the decoder, or None with a warning. Pickled models name this."""
    try:
        # First, since another family's config and arguments may be unlike these.
        require(family_of(model) is not None, "there is no whole-model graph for this class")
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
        if not (value is None or name in GENERATE_ARGUMENTS or (name in _MUST_BE_OFF and is_off(value))):
            raise Unsupported(f"the call has {name}")
    require(not positional, "the call has positional arguments after input_ids")
    require(config.use_cache if use_cache is None else use_cache, "use_cache is off")
    require(config.return_dict if return_dict is None else return_dict, "return_dict is off")
    require(type(logits_to_keep) is int and logits_to_keep >= 0, "logits_to_keep is not a count")
    # A stream or a graph would not see the step being written.
    require(current_scope.get() is PLAIN, "a tz.Stream or a tz.Graph is current")
    runner = _runner_of(model)
    cache = DynamicCache(config=config) if cache is None else cache
    logits = runner.logits(cache, (input_ids, attention_mask, position_ids), logits_to_keep)
    if logits is None:
        return None
    output = MoeCausalLMOutputWithPast if hasattr(config, "num_experts_per_tok") else CausalLMOutputWithPast
    return output(logits=logits, cache=cache)
