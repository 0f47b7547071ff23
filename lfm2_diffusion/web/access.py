"""Who may reach the model. One check guards the whole app, so a new route is closed until it is listed as open."""

import hmac
from urllib.parse import urlsplit

from flask import request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web.callers import has_our_port, is_local_name, listens_on_loopback

OPEN_ENDPOINTS = {"page", "static", "openapi", "probes.health", "probes.ready", "telemetry.metrics"}


def check_access(settings: Settings) -> None:
    if not settings.api_key and _is_rebound(settings):
        raise Forbidden("This server answers to localhost. For another name, put its origin in LFM2_CORS_ORIGINS.")
    # A browser's preflight carries no key, and a request without an endpoint gets its 404.
    if request.endpoint in (None, *OPEN_ENDPOINTS) or request.method == "OPTIONS":
        return
    if settings.api_key:
        _check_key(settings.api_key.get_secret_value())
    elif _is_cross_site() and not {"*", request.origin} & set(settings.cors_origins):
        raise Forbidden("Another site's page may call this server only if LFM2_CORS_ORIGINS names that site.")


def _check_key(key: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    # A proxy may want Authorization for itself, as that of a private Space does.
    offered = (given if scheme.lower() == "bearer" else "", request.headers.get("X-API-Key", ""))
    if not any(hmac.compare_digest(one.strip().encode(errors="replace"), key.encode()) for one in offered):
        message = "This server needs its API key, as Authorization: Bearer KEY or as X-API-Key: KEY."
        raise Unauthorized(message, www_authenticate=WWWAuthenticate("bearer"))


def _is_rebound(settings: Settings) -> bool:
    """Another site can point its own name at loopback, and its page is then of this origin."""
    is_named = {"*", f"http://{request.host.lower()}"} & {*settings.cors_origins}
    return listens_on_loopback(request) and has_our_port(request) and not (is_local_name(request) or is_named)


def _is_cross_site() -> bool:
    """Browsers say so over HTTPS and to localhost. Elsewhere they tell only where the page is from."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    # A proxy may have changed Host. But another site's page cannot add a header without passing a preflight.
    if not (page := request.origin or request.referrer) or "X-Requested-With" in request.headers:
        return False
    try:
        return urlsplit(page).netloc != request.host
    except ValueError:
        return True
