"""Who is asking, as far as the server can tell: for their share of the queue, and for prefix caching."""

import hmac
import os
import secrets
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from flask import Request

from lfm2_diffusion.settings import Settings

PUBLIC_ALLOWANCE = 16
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


def default_salt(request: Request, settings: Settings) -> str:
    """For a request without a `cache_salt`: its address's, or a new one if that address may be many people's."""
    address = _parsed(request.remote_addr or "")
    if not address or not _is_one_caller(address, request, settings):
        return secrets.token_hex()
    return hmac.digest(_secret(), address.packed, "sha256").hex()


def _is_one_caller(address: IPv4Address | IPv6Address, request: Request, settings: Settings) -> bool:
    if settings.proxy_hops:
        return "X-Forwarded-For" in request.headers and len(request.access_route) >= settings.proxy_hops
    # By default nginx adds no header, but speaks HTTP/1.0. A private address may be a NAT, as Docker's is.
    is_proxied = any(name in request.headers for name in PROXY_HEADERS) or "SPACE_ID" in os.environ
    is_proxied |= request.environ.get("SERVER_PROTOCOL") == "HTTP/1.0"
    return not is_proxied and (address.is_global or address.is_loopback)


@cache
def _secret() -> bytes:
    """So that nobody can send another's salt as their own."""
    return secrets.token_bytes()


def _parsed(address: str) -> IPv4Address | IPv6Address | None:
    host = address.partition(":")[0] if address.count(":") == 1 else address.lstrip("[").partition("]")[0]
    try:
        parsed = ip_address(host)
    except ValueError:
        return None
    return getattr(parsed, "ipv4_mapped", None) or parsed
