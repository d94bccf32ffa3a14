"""`tz.Engine`: takes requests, and advances all of them a step at a time."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo.checkpoints.reader import Checkpoint
from terrazzo.diagnostics import needing_extra
from terrazzo.engine.cache_layout import (
    KV_CACHE_DTYPES,
    CacheLayout,
    Limits,
    cache_groups,
    keeps,
    plan_layout,
)
from terrazzo.engine.loop import Loop
from terrazzo.engine.placement import Placement, placement_on
from terrazzo.engine.prompts import Prompt, checked_tokens, end_tokens, tokenizer_of
from terrazzo.engine.request import Completion, Request, Update
from terrazzo.engine.runner import Runner
from terrazzo.engine.sampler import Sampler
from terrazzo.engine.sampling import SamplingParams
from terrazzo.formats import Scheme
from terrazzo.formats.dtypes import float16, float32
from terrazzo.host.operands import FLOATS, either
from terrazzo.host.scopes import PLAIN, current_scope
from terrazzo.host.tensors import as_dtype
from terrazzo.models.loading import load_model
from terrazzo.models.model import Model
from terrazzo.ops.checks import DTypeLike, flag, one_of

if TYPE_CHECKING:
    from terrazzo.engine.grammar import Grammars

_logger = logging.getLogger("terrazzo")
_DEFAULTS = SamplingParams()
# While another thread steps, a caller checks this often whether it should take over.
_HANDOVER_SECONDS = 0.005


class Stats(NamedTuple):
    """An engine's load now, and its totals so far.

    Attributes:
        waiting: Requests that have no pages yet, or have been preempted.
        running: Requests in the batch.
        kv_cache_usage: The share of the KV cache that running requests hold, from 0 to 1.
        kv_cache_bytes: The size of the KV cache.
        steps: Passes through the model.
        prompt_tokens: The prompt tokens of the requests that have had their first token.
        cached_tokens: Those of them that came from the prefix cache.
        generated_tokens: New tokens.
        preemptions: How often a request has had to give up its pages.
    """

    waiting: int
    running: int
    kv_cache_usage: float
    kv_cache_bytes: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int


class Engine:
    """A language model with continuous batching, chunked prefill and a paged KV cache that reuses prefixes.

    It needs neither torch nor transformers. It has no thread of its own: whoever waits for tokens runs the
    steps, for all requests. Any thread may call any method.

    Args:
        name_or_folder: A checkpoint's name on the hub, or its folder.
        scheme: What to quantise a float checkpoint's matrices to, as it is loaded.
        precision: As in `tz.ops.linear`.
        head_scheme: What to quantise the output matrix to.
        device: "cpu", or a GPU such as "cuda:0" or "rocm:0".
        dtype: The dtype of the activations: float32, bfloat16 or float16.
        revision: A branch, a tag or a commit of a model on the hub.
        kv_cache_bytes: The memory of the KV cache, all of which cached prefixes may fill. By default it is
            half of what is free, and prefixes fill little of it. On the CPU, only used pages are resident.
        kv_cache_dtype: That of keys and values: "fp8", which is `float8_e4m3fn` with the checkpoint's KV
            scales; or "float16", "bfloat16" or "float32", for grouped-query attention with float32
            activations. By default it is `dtype`, but `precision="int8"` makes such a cache float16.
        max_context: The most tokens of a prompt and its output together. By default it is the model's limit,
            or what the KV cache holds if that is less.
        max_sequences: The most requests that run at once.
        max_step_tokens: The most tokens of a step. A longer prompt is prefilled in chunks.
        prefix_cache: Whether a request may reuse what earlier ones computed for the same first tokens.

    Attributes:
        checkpoint: The files that were loaded.
        tokenizer: The checkpoint's tokenizer, or None if it has none. Prompts are then token ids.
        eos_token_ids: The tokens that end a text.
        kv_cache_dtype: The dtype in which keys and values are kept.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str] | Checkpoint,
        scheme: str | Scheme | None = None,
        precision: str = "exact",
        head_scheme: str | Scheme | None = None,
        device: Any = "cpu",
        *,
        dtype: DTypeLike = "float32",
        revision: str | None = None,
        kv_cache_bytes: int | None = None,
        kv_cache_dtype: str | None = None,
        max_context: int | None = None,
        max_sequences: int = 64,
        max_step_tokens: int = 512,
        prefix_cache: bool = True,
    ) -> None:
        limits = Limits(kv_cache_bytes, max_context, max_sequences, max_step_tokens)
        flag(prefix_cache, "prefix_cache")
        if (dtype := as_dtype(dtype, "dtype", FLOATS)) not in FLOATS:
            raise TypeError(f"dtype is {dtype}; it should be {either(FLOATS)}")
        self._kv_dtype = float16 if precision == "int8" else dtype
        if kv_cache_dtype is not None:
            self._kv_dtype = KV_CACHE_DTYPES[one_of(kv_cache_dtype, "kv_cache_dtype", KV_CACHE_DTYPES)]
            if dtype is not float32 and kv_cache_dtype not in ("fp8", dtype.name):
                raise ValueError(
                    f"kv_cache_dtype is {kv_cache_dtype!r}; with dtype {dtype} it should be that, or 'fp8'"
                )
        self._placement = placement = placement_on(device)
        if not isinstance(name_or_folder, Checkpoint):
            name_or_folder = Checkpoint(name_or_folder, revision=revision)
        self.checkpoint = name_or_folder
        self.tokenizer = tokenizer_of(self.checkpoint)
        self.eos_token_ids = end_tokens(self.checkpoint, self.tokenizer)

        self._options = {"scheme": scheme, "head_scheme": head_scheme, "dtype": dtype, "precision": precision}
        model = self._load_model(**self._options, place=placement.upload if placement.device else None)
        groups = cache_groups(model.needs, self._kv_dtype)
        self.kv_cache_dtype = self._kv_dtype if keeps(groups, self._kv_dtype) else dtype
        if kv_cache_dtype is not None and self.kv_cache_dtype is not self._kv_dtype:
            raise ValueError(f"kv_cache_dtype is {kv_cache_dtype!r}, but no cache of this model takes it")
        weight_bytes = self.checkpoint.nbytes
        layout = plan_layout(groups, limits, model.max_length, self._free_bytes(weight_bytes), weight_bytes)
        runner = self._make_runner(model, layout, placement)
        self.vocab_size, self.max_context = model.vocab_size, runner.layout.max_context
        self.max_sequences = runner.layout.max_sequences
        self._loop = Loop(runner, Sampler(placement.upload, placement.download), keeps_prefixes=prefix_cache)
        self._stepping = threading.Lock()
        self._updates: deque[Update] = deque()

    # Tensor parallelism overrides these: to load a rank's share, and to repeat the runner's calls on all.

    def _load_model(self, **options: Any) -> Model:
        return load_model(self.checkpoint, **options)

    def _free_bytes(self, weight_bytes: int) -> int:
        return self._placement.free_bytes(weight_bytes)

    def _make_runner(self, model: Model, layout: CacheLayout, placement: Placement) -> Runner:
        return Runner(model, layout, placement)

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 256,
        temperature: float = 0,
        ignore_eos: bool = False,
        logprobs: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """Continue each prompt, a string or a list of token ids, and return a `Completion` for each.

        `options` are the other fields of `SamplingParams`. A bad prompt raises before any has run. One that
        fails later is logged, and has the `finish_reason` "error"; the others go on.
        """
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise TypeError(
                f"prompts is {prompts!r:.80}; it should be a list of strings, or of lists of token ids"
            )
        params = SamplingParams(
            max_new_tokens, temperature, ignore_eos=ignore_eos, logprobs=logprobs, **options
        )
        inbox = SimpleQueue[Update]()
        requests = [
            self._request(each, params, inbox.put, f"prompts[{at}]") for at, each in enumerate(prompts)
        ]
        updates: dict[Request, list[Update]] = {request: [] for request in requests}
        for request in requests:
            request.is_streamed = False
        with closing(self._run(requests, inbox)) as run:
            for update in run:
                updates[update.request].append(update)
                if update.error is not None:
                    _logger.error("a prompt has failed: %s", update.error, exc_info=update.error)
        return [Completion.of(each) for each in updates.values()]

    def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Generator[Update, None, None]:
        """Check a prompt, and return an iterator over its updates. Closing that early aborts the request."""
        inbox = SimpleQueue[Update]()
        return self._run([self._request(prompt, params, inbox.put)], inbox)

    def submit(self, prompt: Prompt, params: SamplingParams = _DEFAULTS) -> Request:
        """Check a request and queue it, without waiting for a step. Its updates come from `step`.

        Raises:
            ContextOverflow: If the prompt is too long. This is a ValueError, as other bad requests raise.
        """
        self._loop.add(request := self._request(prompt, params, self._updates.append))
        return request

    def step(self) -> list[Update]:
        """Run one step, if there is work, and return the new updates of the requests from `submit`.

        A request's failure is in its last update, and is not raised.
        """
        _refuse_in_stream()
        self._step()
        updates = []
        with suppress(IndexError):
            while True:
                updates.append(self._updates.popleft())
        return updates

    def abort(self, request: Request) -> None:
        """Have the next step end a request and free its pages, unless it has ended."""
        if not isinstance(request, Request):
            raise TypeError(f"request is {request!r:.80}; it should be what submit() returned")
        self._loop.abort(request)

    @property
    def has_work(self) -> bool:
        """Whether `step` has anything to run or to return."""
        return bool(self._loop.requests or self._updates)

    def stats(self) -> Stats:
        """Return the engine's counters, without waiting for a step."""
        loop, scheduler = self._loop, self._loop.scheduler
        running = len(scheduler.running)
        load = max(len(loop.requests) - running, 0), running, scheduler.cache.usage, loop.runner.layout.nbytes
        totals = loop.steps, loop.prompt_tokens, loop.cached_tokens, loop.generated_tokens
        return Stats(*load, *totals, scheduler.preemptions)

    @cached_property
    def grammars(self) -> Grammars:
        """The compiler of JSON schemas and grammars for this vocabulary. It needs the serve extra."""
        if self.tokenizer is None:
            raise ValueError(f"a schema or grammar needs a tokenizer, and {self.checkpoint.folder} has none")
        with needing_extra("serve"):
            from terrazzo.engine.grammar import Grammars
        return Grammars(self.tokenizer, self.vocab_size, self.eos_token_ids)

    def _request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        deliver: Callable[[Update], object],
        name: str = "prompt",
    ) -> Request:
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params is {params!r:.80}; it should be a SamplingParams")
        if self.tokenizer is None and (isinstance(prompt, str) or params.stop):
            what = f"{name} is a string" if isinstance(prompt, str) else "stop is given"
            raise ValueError(f"{what}, but {self.checkpoint.folder} has no tokenizer.json; use token ids")
        if self.tokenizer is not None and isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        tokens = checked_tokens(prompt, name, self.vocab_size, self.max_context, params.max_new_tokens > 0)
        if (token := max(params.logit_bias, default=0)) >= self.vocab_size:
            raise ValueError(f"logit_bias has the token {token}; ids should be below {self.vocab_size}")
        matcher = self.grammars.matcher(params.json_schema, params.grammar) if params.is_constrained else None
        return Request(
            tokens,
            params,
            deliver,
            max_context=self.max_context,
            eos_token_ids=self.eos_token_ids,
            tokenizer=self.tokenizer,
            matcher=matcher,
        )

    def _run(self, requests: list[Request], inbox: SimpleQueue[Update]) -> Generator[Update, None, None]:
        """Yield these requests' updates, and run steps whenever there is none and no other thread is."""
        _refuse_in_stream()
        unfinished = len(requests)
        try:
            for request in requests:
                self._loop.add(request)
            while unfinished:
                if inbox.empty() and not self._stepping.locked():
                    self._step()
                    continue
                try:
                    update = inbox.get(timeout=_HANDOVER_SECONDS)
                except Empty:
                    continue
                unfinished -= update.finish_reason is not None
                yield update
        finally:
            if unfinished:
                for request in requests:
                    self._loop.abort(request)
                if not self._stepping.locked():
                    with self._stepping:
                        self._loop.take_news()

    def _step(self) -> None:
        with self._stepping:
            if self._placement.is_current:
                self._loop.step()
                return
            if self._loop.requests and not (self._placement.is_fixed or self._loop.scheduler.running):
                self._move(Placement())
            with self._placement.entered():
                self._loop.step()

    def _move(self, placement: Placement) -> None:
        """Load the model again for another target, as when a caller has entered or left `tz.emulate`."""
        model, layout = self._load_model(**self._options, place=None), self._loop.runner.layout
        pairs = zip(layout.groups, cache_groups(model.needs, self._kv_dtype), strict=True)
        layout = replace(layout, groups=tuple(replace(old, dtypes=new.dtypes) for old, new in pairs))
        self._loop.restart_on(self._make_runner(model, layout, placement))
        self._placement = placement

    def __reduce__(self) -> Any:
        raise TypeError("an engine cannot be copied or pickled; make another")

    def __repr__(self) -> str:
        return f"Engine({str(self.checkpoint.folder)!r}, max_context={self.max_context})"


def _refuse_in_stream() -> None:
    if current_scope.get() is not PLAIN:
        raise RuntimeError("the engine waits for each step's tokens, so it cannot run in a stream or a graph")
