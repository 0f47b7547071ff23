"""Who is asking, as far as the server can tell: for their share of the queue, and for prefix caching."""

import os
import re
import secrets
import socket
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from flask import Request

from lfm2_diffusion.settings import Settings

PUBLIC_ALLOWANCE = 16
LOCAL_DOMAINS = (".localhost", ".local", ".internal")  # no public DNS has these
PROXY_HEADERS = ("X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP", "Forwarded", "Via")


def allowance_of(address: str, settings: Settings) -> tuple[str, int]:
    """Who is asking, and how many requests they may have open.

    A private address is a local client or a proxy with many visitors behind it, so it gets most of the queue.
    """
    shared = settings.max_answers + settings.queue_size * 3 // 4
    if not (parsed := _parsed(address)):
        return "unknown", settings.per_address or shared
    # One subscriber has a whole IPv6 /64.
    visitor = parsed.packed[:8].hex()
    return visitor, settings.per_address or (min(PUBLIC_ALLOWANCE, shared) if parsed.is_global else shared)


def default_salt(request: Request) -> str:
    """For a request without a `cache_salt`. Programs on this machine share one, and all others get a new one."""
    address = _parsed(request.remote_addr or "")
    # nginx can forward without any header that tells of it, but then speaks HTTP/1.0.
    is_forwarded = any(name in request.headers for name in PROXY_HEADERS) or "SPACE_ID" in os.environ
    is_forwarded |= request.environ.get("SERVER_PROTOCOL") == "HTTP/1.0"
    is_local = address and address.is_loopback and is_local_name(request) and has_our_port(request)
    return _secret() if is_local and not is_forwarded else secrets.token_hex()


def is_local_name(request: Request) -> bool:
    """No stranger's DNS can have made the request's `Host` lead here."""
    name = re.sub(r":\d+$", "", request.host).lower().removesuffix(".")
    return bool(_parsed(name)) or f".{name}".endswith(LOCAL_DOMAINS) or name == socket.gethostname().lower()


def has_our_port(request: Request) -> bool:
    """A `Host` that a proxy or a tunnel has passed on has the port of that."""
    port = re.search(r":(\d+)$", request.host)
    return (port[1] if port else "80") == request.environ.get("SERVER_PORT")


def listens_on_loopback(request: Request) -> bool:
    return bool((address := _parsed(request.environ.get("SERVER_NAME", ""))) and address.is_loopback)


@cache
def _secret() -> str:
    """So that nobody can send another's salt as their own."""
    return secrets.token_hex()


def _parsed(address: str) -> IPv4Address | IPv6Address | None:
    host = address.partition(":")[0] if address.count(":") == 1 else address.lstrip("[").partition("]")[0]
    try:
        parsed = ip_address(host)
    except ValueError:
        return None
    return getattr(parsed, "ipv4_mapped", None) or parsed
