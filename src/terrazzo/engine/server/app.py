"""The routes, and the path of a completion from its body to its response."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from terrazzo.engine.prompts import ContextOverflow
from terrazzo.engine.server.chat import Chat
from terrazzo.engine.server.choices import Json, Plan
from terrazzo.engine.server.completions import plan_completion
from terrazzo.engine.server.errors import ApiError
from terrazzo.engine.server.guard import Guard
from terrazzo.engine.server.metrics import Metrics
from terrazzo.engine.server.protocol import Body, ChatBody, CompletionBody, parse_body
from terrazzo.engine.server.worker import Job, Worker
from terrazzo.engine.tokenizer import TextTooLong, Tokenizer


def create_app(
    worker: Worker, tokenizer: Tokenizer, chat: Chat | None, name: str, api_key: str | None
) -> FastAPI:
    """Return the application that serves a worker's model as `name`. `chat` is None with no template."""
    engine, metrics = worker.engine, Metrics(worker.engine)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "terrazzo"}
    card["max_model_len"] = engine.max_context
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, api_key=api_key, metrics=metrics)

    def check_model(given: str) -> None:
        if given not in ("", name, name.rstrip("/").rpartition("/")[2]):
            raise ApiError(404, f"the model is {name!r}, not {given!r:.200}", "model", "model_not_found")

    async def complete(request: Request, kind: type[Body], make_plan: Callable[[Any], Plan]) -> Response:
        started = time.monotonic()
        worker.check_room(1)
        with _as_bad_request():
            body = await asyncio.to_thread(parse_body, kind, request.state.body)
            check_model(body.model)
            job = worker.open(body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1))
            request.state.cleanup.callback(worker.close, job)
            plan = await asyncio.to_thread(make_plan, body)
            await worker.submit(job, plan.sequences)
        answer = _Answer(plan, job, name, metrics, started)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(answer.events(), media_type="text/event-stream", headers=headers)
        return Response(await answer.whole(), media_type="application/json")

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        if chat is None:
            raise ApiError(400, "the model has no chat template; use /v1/completions, or --chat-template")
        return await complete(request, ChatBody, chat.plan)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(
            request, CompletionBody, lambda body: plan_completion(body, tokenizer, engine.max_context)
        )

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{given:path}")
    async def model(given: str) -> Json:
        check_model(given)
        return card

    @app.get("/health")
    async def health() -> Json:
        if worker.refusal:
            raise ApiError(503, str(worker.refusal))
        return {"status": "ok"}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        response = ApiError(
            error.status_code, f"{request.method} {request.scope['path']}: {error.detail}"
        ).response()
        response.headers.update(error.headers or {})
        return response

    return app


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except (ContextOverflow, TextTooLong) as error:
        raise ApiError(400, str(error), code="context_length_exceeded") from None
    except (ValueError, TypeError) as error:
        raise ApiError(400, str(error)) from None


class _Answer:
    """The response to one plan, as server-sent events or whole."""

    def __init__(self, plan: Plan, job: Job, model: str, metrics: Metrics, started: float) -> None:
        self._plan, self._job, self._metrics, self._started = plan, job, metrics, started
        self._head = {"id": f"{plan.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = model
        self._new_tokens, self._cached_tokens = 0, [0] * job.size

    async def events(self) -> AsyncIterator[bytes]:
        head: Json = {**self._head, "object": self._plan.chunk_object}
        if reports_usage := self._plan.body.stream_options.include_usage:
            head["usage"] = None
        try:
            async for index, part in self._parts():
                yield _event({**head, "choices": [{"index": index, **part}]})
            if reports_usage:
                yield _event({**head, "choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error.body())
        yield b"data: [DONE]\n\n"

    async def whole(self) -> bytes:
        parts: list[list[Json]] = [[] for _ in self._plan.choices]
        async for index, part in self._parts():
            parts[index].append(part)
        choices = [
            {"index": index, **each.join(parts[index])} for index, each in enumerate(self._plan.choices)
        ]
        return to_json(
            {**self._head, "object": self._plan.whole_object, "choices": choices, "usage": self._usage()}
        )

    async def _parts(self) -> AsyncIterator[tuple[int, Json]]:
        times: dict[int, float] = {}
        while self._job.unfinished:
            index, update = await self._job.get()
            now = time.monotonic()
            latency = self._metrics.next_token if index in times else self._metrics.first_token
            latency.observe(now - times.get(index, self._started))
            times[index] = now
            self._new_tokens += update.token_id is not None
            self._cached_tokens[index] = max(self._cached_tokens[index], update.cached_tokens)
            choice = self._plan.choices[index]
            # A whole prompt's log-probabilities would hold the event loop up.
            part = (
                await asyncio.to_thread(choice.add, update) if update.prompt_logprobs else choice.add(update)
            )
            if part is not None:
                yield index, part
        self._metrics.duration.observe(time.monotonic() - self._started)

    def _usage(self) -> Json:
        n = self._plan.body.n
        prompt_tokens = sum(len(prompt) for prompt, _ in self._plan.sequences[::n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens[::n])},
        }


def _event(content: Json) -> bytes:
    # Some clients also split lines at U+2028 and the like, so all but ASCII is escaped.
    return b"data: " + to_json(content, ensure_ascii=True) + b"\n\n"
