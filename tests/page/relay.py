"""A reverse proxy that puts the real server under a path prefix, and can stall or cut an answer mid-line."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

PREFIX = "/some/prefix"
EMBEDDING = '<link rel="icon" href="data:,"><iframe src="{}" width="900" height="700"></iframe>'
FORWARDED = ("Content-Type", "Content-Security-Policy")


class Relay(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.embedding_url = f"http://localhost:{self.server_port}/"  # another site, with the page in a frame
        self.stall_at = None  # an answer stalls halfway through this line, until `resume`
        self.cut = False  # ... and then ends there
        self.resume = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        relay = self.server
        if self.path == "/":
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(EMBEDDING.format(relay.upstream).encode())
        elif self.path.startswith(PREFIX):
            self.forward(relay)
        else:
            self.send_error(404)

    def forward(self, relay):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = relay.upstream + self.path.removeprefix(PREFIX)
        reply = requests.request(self.command, url, data=body, headers={"Content-Type": "application/json"})
        self.send_response(reply.status_code)
        for name in FORWARDED:
            self.send_header(name, reply.headers.get(name, ""))
        self.end_headers()
        content, sent = reply.content, 0
        with suppress(ConnectionError):
            if body and relay.stall_at is not None:
                *whole, half = content.splitlines(keepends=True)[: relay.stall_at + 1]
                sent = sum(map(len, whole)) + len(half) // 2
                self.wfile.write(content[:sent])
                relay.resume.wait()
                if relay.cut:
                    return
            self.wfile.write(content[sent:])

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def relay_to(upstream):
    with Relay(upstream) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        yield relay
        relay.resume.set()
        relay.shutdown()
