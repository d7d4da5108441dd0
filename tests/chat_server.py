"""A chat API on loopback that says what a test needs."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio


def says(content=None, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}, {}


@contextlib.contextmanager
def serving(*answers):
    """The address of a server that gives `answers` in turn and then repeats the last, and the requests that it got."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"key": self.headers["Authorization"], "headers": self.headers})
            answer = answers[min(len(requests), len(answers)) - 1]
            status, body, headers = answer() if callable(answer) else answer
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def recorded_pauses(monkeypatch):
    """The client's pauses between attempts, which are recorded instead of taken."""
    taken = []

    async def record(seconds):
        taken.extend([seconds] * (seconds > 0.1))
        await asyncio.sleep(0)

    monkeypatch.setattr(anyio, "sleep", record)
    return taken
