"""What stands between a connection and the routes: the API key, limits on bodies, and hang-ups."""

import asyncio
import hashlib
import hmac
import logging
import traceback
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from terrazzo.engine.server.errors import ApiError
from terrazzo.engine.server.metrics import Metrics

# The manual states these limits.
MAX_BODY_BYTES = 16 << 20
MAX_HELD_BYTES = 256 << 20
UPLOAD_SECONDS = 30.0

_OPEN_PATHS = ("/health", "/metrics")
_HUNG_UP = 499

_logger = logging.getLogger("terrazzo")


class Guard:
    """ASGI middleware. It reads the body, and cancels the route if the client then hangs up.

    A route finds the body in `request.state.body`, and in `request.state.cleanup` an `ExitStack` that is
    closed however the response ends.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._metrics, self._held_bytes = app, metrics, 0
        self._key_digest = None if api_key is None else hashlib.sha256(api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        status, is_complete = 0, False

        async def watched_send(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            with ExitStack() as cleanup:
                self._authorize(scope)
                state = scope["state"] = dict[str, object](cleanup=cleanup)
                cleanup.callback(state.clear)  # An idle connection keeps its last scope.
                state["body"] = await self._read_body(Request(scope, receive), cleanup)
                await self._run_until_hang_up(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, ApiError):
                _logger.exception("a request failed")
            if not status:
                known = error if isinstance(error, ApiError) else ApiError(500, "the server failed")
                await known.response()(scope, receive, watched_send)
            _drop_frames(error)
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.responses.labels(route, status if is_complete else _HUNG_UP).inc()

    def _authorize(self, scope: Scope) -> None:
        if scope["path"] in _OPEN_PATHS:
            return
        headers = Headers(scope=scope)
        if self._key_digest is None:
            if "origin" in headers:  # Any web page can make a browser post to loopback.
                raise ApiError(403, "requests from web pages are served only with --api-key")
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        if not hmac.compare_digest(digest, self._key_digest) or scheme.lower() != "bearer":
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _read_body(self, request: Request, cleanup: ExitStack) -> bytes:
        body = bytearray()
        cleanup.callback(self._release, sizes := list[int]())
        limit = MAX_BODY_BYTES if request.method == "POST" and request.scope["path"] not in _OPEN_PATHS else 0
        too_large = ApiError(413, f"the body has over {limit:,} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > limit:
                        raise too_large
                    if self._held_bytes + len(chunk) > MAX_HELD_BYTES:
                        raise ApiError(429, "the server holds too many large requests; try again later")
                    body += chunk
                    sizes[:] = [len(body)]
                    self._held_bytes += len(chunk)
        except TimeoutError:
            raise ApiError(408, f"the body took over {UPLOAD_SECONDS:g} s to arrive") from None
        return bytes(body)

    def _release(self, sizes: list[int]) -> None:
        self._held_bytes -= sum(sizes)

    async def _run_until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def never() -> Message:
            return await asyncio.Future()

        # Once the body is read, `receive` returns only when the client has left or the response is complete.
        route, hang_up = (
            asyncio.ensure_future(self._app(scope, never, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([route, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            route.cancel()
            hang_up.cancel()
            await asyncio.wait([route])
        if not route.cancelled():
            route.result()


def _drop_frames(error: BaseException | None) -> None:
    """An error and its frames form a cycle, which would keep a large body until a full garbage collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__
