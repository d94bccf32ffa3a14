"""The server's life: its socket, its connections, and draining them when it is told to stop."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from terrazzo.diagnostics import choose, warn_once
from terrazzo.engine.chat_template import load_chat_template, read_template
from terrazzo.engine.server.app import create_app
from terrazzo.engine.server.chat import Chat
from terrazzo.engine.server.dialects import DIALECTS
from terrazzo.engine.server.errors import ApiError
from terrazzo.engine.server.worker import Worker
from terrazzo.engine.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from terrazzo.engine.engine import Engine

STALL_SECONDS = 30.0
_BACKLOG = 2048
# After each kernel, the engine's thread waits this long at most for a thread that is running Python.
_SWITCH_SECONDS = 0.0005
_FLUSH_SECONDS = 5
# They parse and tokenise. Each keeps a few megabytes in its own malloc arena.
_PREPARING_THREADS = 4


@dataclass(frozen=True)
class Settings:
    """The options of `terrazzo serve` that are not the engine's."""

    name: str
    api_key: str | None = None
    max_queue: int = 256
    drain_timeout: float = 60.0
    chat_template: Path | None = None
    tool_format: str | None = None

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and all("!" <= each <= "~" for each in key)):
            raise ValueError("the API key should be one or more visible ASCII characters")
        if not 0 <= self.drain_timeout < 1e9:
            raise ValueError(f"--drain-timeout is {self.drain_timeout}; it should be a number of seconds")
        if self.tool_format is not None:
            choose(self.tool_format, DIALECTS, "--tool-format")
        if self.chat_template is not None:
            read_template(self.chat_template)


def listen(host: str, port: int) -> socket.socket:
    """Take a port, before the model loads. Connections wait there until the server runs."""
    if not host:
        raise ValueError("--host is empty; 0.0.0.0 means every interface")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise OSError(f"cannot listen on {host}, port {port}: {reason}") from None


class Server(uvicorn.Server):
    """Serves an engine, of which it uses only the public members, and `step` from only one thread."""

    def __init__(self, engine: "Engine", settings: Settings) -> None:
        folder = engine.checkpoint.folder
        tokenizer = engine.tokenizer or load_tokenizer(folder)  # which says what is missing
        template = load_chat_template(folder, tokenizer, settings.chat_template)
        chat = None if template is None else Chat(engine, template, settings.tool_format)
        self.worker, self._settings = Worker(engine, settings.max_queue, self.stop), settings
        config = uvicorn.Config(
            create_app(self.worker, tokenizer, chat, settings.name, settings.api_key),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=int(STALL_SECONDS),
            timeout_graceful_shutdown=int(settings.drain_timeout) + _FLUSH_SECONDS,
        )
        super().__init__(config)

    def stop(self, *_: object) -> None:
        """Stop accepting, and end once the requests in progress have. Any thread may call this."""
        self.should_exit = True

    def run_until_signalled(self, listener: socket.socket, announce: Callable[[str], None]) -> None:
        """Serve on the main thread until SIGTERM or SIGINT. `announce` is given the URL first."""
        host, port = listener.getsockname()[:2]
        if self._settings.api_key is None and not ip_address(host).is_loopback:
            warn_once("anyone who can reach %s can use the model; --api-key prevents that", host)
        sys.setswitchinterval(_SWITCH_SECONDS)
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, self.stop)  # uvicorn raises the signal again once it has drained.
        announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_PREPARING_THREADS))
        self.worker.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        late = ApiError(503, "the server is shutting down")
        asyncio.get_running_loop().call_later(self._settings.drain_timeout, self.worker.refuse_all, late)
        await super().shutdown(sockets)
        await asyncio.to_thread(self.worker.stop)


class _Connection(H11Protocol):
    """Drops a client that neither finishes its headers nor reads its answer; uvicorn would wait for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._progress: object = None
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_idle = self.cycle is None or self.cycle.response_complete
        progress = self.cycle, is_idle, unsent
        if (is_idle or unsent) and progress == self._progress:
            self.transport.abort()
        self._progress, self._timer = progress, self.loop.call_later(STALL_SECONDS, self._watch)
