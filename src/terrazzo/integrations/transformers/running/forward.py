"""The shortcut of a whole model: which calls the decoder can answer, and answering them."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from terrazzo.diagnostics import warn_once
from terrazzo.host.recycling import recycling
from terrazzo.host.scopes import PLAIN, current_scope
from terrazzo.integrations.transformers.running.decoder import RECORDED_OUTPUTS, Decoder, family_of
from terrazzo.integrations.transformers.running.layerwise import GENERATE_ARGUMENTS
from terrazzo.integrations.transformers.running.parts import Unsupported, require
from terrazzo.integrations.transformers.running.rooms import MOST_RECORDED_SEQUENCES, Room, Rooms
from terrazzo.integrations.transformers.running.shortcuts import is_off, original_class
from terrazzo.integrations.transformers.running.step import Indices
from terrazzo.integrations.transformers.running.storage import Storage, layers_of
from terrazzo.integrations.transformers.running.watch import Watch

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
    """None for a mask that hides anything else."""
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
    """None where the model's own `forward` is the better one: it reports bad tokens, and prefills MLA."""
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
    if count > 1 and not decoder.attention.serves_prompts:
        return None
    positions = positions if len(positions) == sequences else positions.repeat(sequences, 0)
    return _Call(tokens, positions.astype(np.int64), past, padding)


class _Runner:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._rooms = decoder, Rooms(decoder)
        # Beside the caches, so that copies and pickles of those stay plain, and none keeps the model alive.
        self._storages: WeakKeyDictionary[Any, Storage] = WeakKeyDictionary()

    def logits(self, cache: Any, inputs: tuple[Any, Any, Any], kept: int) -> torch.Tensor | None:
        decoder = self._decoder
        if (layers := layers_of(cache, len(decoder.layers))) is None:
            raise Unsupported(f"its {type(cache).__name__} is not a plain DynamicCache")
        storage = self._storages.get(cache)
        if storage is not None and not storage.is_behind(layers):
            del self._storages[cache]
            storage = None
        call = _read_call(decoder, *inputs, layers[0].get_seq_length() if storage is None else storage.length)
        if call is None:
            return None
        sequences, count = call.tokens.shape
        length, will_last = call.past + count, True
        if storage is None or not storage.suits(sequences, length):
            storage = Storage(decoder, *self._rooms.lend(sequences, length))
            require(storage.take_over(layers, call.past), "the cache's tensors have another shape or type")
            will_last = storage.room.is_small  # beam search leaves a large one after each step
        if count == 1 and will_last and sequences <= MOST_RECORDED_SEQUENCES:
            logits = storage.room.replay(*call)
        else:
            logits = self._run_once(storage.room, call, kept)
        storage.show(layers, length)
        self._storages[cache] = storage
        return logits if decoder.logits_divisor == 1 else logits.div_(decoder.logits_divisor)

    def _run_once(self, room: Room, call: _Call, kept: int) -> torch.Tensor:
        decoder = self._decoder
        step = decoder.new_step(*call.tokens.shape)
        step.write(call.tokens, call.past, call.padding)
        step.angles = *decoder.angles(torch.from_numpy(call.positions)), step.rows
        decoder.attention.prepare(step, room.capacity)
        with recycling():
            hidden_states = decoder.hidden_states(step, room.tensor, kept)
        return decoder.unscaled_logits(hidden_states)


class _Reading(NamedTuple):
    """What a model was last seen to be. A copy or a pickle of the model has nothing in its place."""

    watch: Watch
    runner: _Runner | str  # or why there is none

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return tuple, ()


def _runner_of(model: Any) -> _Runner:
    runner: _Runner | str
    watch, runner = vars(model).get("_terrazzo_reading") or (None, "")
    if watch is None or not watch.sees_no_change(model):
        try:
            runner = _Runner(Decoder(model))
        except Unsupported as reason:
            runner = str(reason)
        watch = Watch(model)
        model._terrazzo_reading = _Reading(watch, runner)
    if isinstance(runner, str):
        raise Unsupported(runner)
    wants_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in watch.parameters)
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
    """The model's output from the whole decoder; or None, with a warning that gives the reason."""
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
