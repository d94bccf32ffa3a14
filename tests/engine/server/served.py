"""A server on a loopback port of its own, in this process, and clients for it."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import openai

from terrazzo.engine.engine import Engine
from terrazzo.engine.server.serving import Server, Settings, listen

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


class SteeredEngine(Engine):
    """The real engine. With a `script` it writes that text, and while `is_free` is clear it does not step."""

    script = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.is_free, self.prompts = threading.Event(), []
        self.is_free.set()

    def submit(self, prompt, params):
        self.prompts.append(prompt)
        if self.script is not None:
            tokens = self.tokenizer.encode(self.script)
            if params.grammar is not None:  # The request's own grammar has to allow it.
                matcher = self.grammars.matcher(grammar=params.grammar)
                for token in tokens:
                    matcher.advance(token)
            params = replace(params, grammar="start: " + " ".join(f"<[{each}]>" for each in tokens))
        return super().submit(prompt, params)

    def step(self):
        return super().step() if self.is_free.wait(0.01) else []


class Client:
    def __init__(self, port, api_key=None):
        self.address, self.headers = ("127.0.0.1", port), {"Authorization": f"Bearer {api_key}"}
        url, direct = f"http://127.0.0.1:{port}/v1", openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=url, api_key=api_key or "none", max_retries=0, http_client=direct
        )

    def ask(self, path, body=None, headers=None):
        """The status and the body of one exchange, which is a GET if it has no body."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection(*self.address, timeout=300)) as connection:
            connection.request(
                "GET" if body is None else "POST", path, content, self.headers | (headers or {})
            )
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def begin(self, path, body, length=None):
        """Send a request, and return its socket unread."""
        content = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(content)}\r\n\r\n"
        connection = socket.create_connection(self.address, timeout=300)
        connection.sendall(head.encode() + content)
        return connection

    def metric(self, name):
        lines = self.ask("/metrics")[1].splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def is_idle(self):
        return not self.metric(("terrazzo_sequences_", "terrazzo_kv_cache_usage"))


@contextmanager
def serving(engine, **settings):
    server = Server(engine, Settings("tiny", **settings))
    with listen("127.0.0.1", 0) as listener:
        client = Client(listener.getsockname()[1], settings.get("api_key"))
        client.server, thread = server, threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield client
        finally:
            client.openai.close()
            server.stop()
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def events_of(text):
    *events, last = (line.removeprefix("data: ") for line in text.split("\n\n")[:-1])
    assert last == "[DONE]"
    return [json.loads(each) for each in events]
