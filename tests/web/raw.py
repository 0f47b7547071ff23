"""Clients that a library would not let us be: they leave, stall, or stop mid-request."""

import json
import socket

ENDLESS = "endless pace=0.05|abc"  # over 25 seconds on a canvas of 512


def user(content):
    return [{"role": "user", "content": content}]


def connect(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    return connection


def send(server, path, body=None, headers=""):
    """An open connection with the request sent and nothing read."""
    content = b"" if body is None else json.dumps(body).encode()
    head = f"{'POST' if content else 'GET'} {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {len(content)}"
    connection = connect(server)
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection


def occupy(server, headers=""):
    """A request that is accepted, and keeps its place until the connection is closed."""
    connection = send(server, "/api/generate", {"prompt": ENDLESS, "max_tokens": 512}, headers)
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


def lines(response):
    return (json.loads(line) for line in response.iter_lines(chunk_size=None))
