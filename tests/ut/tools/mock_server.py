"""A small OpenAI-compatible server on loopback, whose answers a test decides."""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Body = dict[str, Any]
# A status and a body, or None to close the connection without a word.
Response = tuple[int, Body | str] | None


def completion(num_tokens: int = 10, hits: dict[str, int] | None = None, **choice: Any) -> tuple[int, Body]:
    params = None if hits is None else {"ascend_cache_hits": hits}
    return 200, {"usage": {"prompt_tokens": num_tokens}, "choices": [choice], "kv_transfer_params": params}


def refusal(status: int, message: str) -> tuple[int, Body]:
    return status, {"error": {"message": message}}


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer: Callable[[Body], Response] = lambda body: completion()
        self.authorization: str | None = None
        self.max_model_len = 8192
        self.prefix = self.query = ""
        self.pages: dict[str, Response] = {}
        self.paths: list[str] = []
        self.bodies: list[Body] = []
        self.ranks: set[str | None] = set()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A command that has failed hangs up on its other requests."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: MockServer

    def do_GET(self) -> None:
        models = [{"id": "base", "max_model_len": self.server.max_model_len}, {"id": "adapter"}]
        pages = {"/v1/models": (200, {"data": models}), "/version": (200, {"version": "0.35.0"})} | self.server.pages
        if self.server.authorization not in (None, self.headers["Authorization"]):
            self._send(refusal(401, f"{self.headers['Authorization']} is wrong"))
        else:
            paths = {self.server.prefix + path + self.server.query: page for path, page in pages.items()}
            self._send(paths.get(self.path, refusal(404, "Not Found")))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.paths.append(self.path)
        self.server.bodies.append(body)
        self.server.ranks.add(self.headers["X-data-parallel-rank"])
        is_allowed = self.server.authorization in (None, self.headers["Authorization"])
        self._send(self.server.answer(body) if is_allowed else refusal(401, "Unauthorized"))

    def _send(self, response: Response) -> None:
        if response:
            self.send_response(response[0])
            self.end_headers()
            self.wfile.write((response[1] if isinstance(response[1], str) else json.dumps(response[1])).encode())

    def log_message(self, *args: Any) -> None:
        """Tests read the command's standard error."""


@contextmanager
def serving() -> Iterator[MockServer]:
    server = MockServer()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.stop()
