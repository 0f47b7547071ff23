"""The app factory."""

import gzip
import logging
import re
from functools import partial
from pathlib import Path

from flask import Flask, Response, request
from flask_cors import CORS
from werkzeug.middleware.proxy_fix import ProxyFix

from lfm2_diffusion.engine.service import Load, Service, load_engine
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web import decisions, errors, ndjson, openapi, probes, telemetry, texts
from lfm2_diffusion.web.access import check_access
from lfm2_diffusion.web.body import body_limit
from lfm2_diffusion.web.gate import Gate
from lfm2_diffusion.web.openai import routes as openai
from lfm2_diffusion.web.openai import tokens

STATIC = Path(__file__).parent.parent / "static"
# No frame-ancestors and no X-Frame-Options: a Hugging Face Space is a cross-site frame.
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def create_app(settings: Settings | None = None, *, wait: bool = False, load: Load = load_engine) -> Flask:
    """The WSGI app, whose model loads in the background. With `wait` it returns when ready, or raises `LoadError`."""
    settings = settings or Settings.read()
    _start_logging()
    service = Service(settings, load)
    gate = Gate(settings, service)

    app = Flask(__name__, static_folder=STATIC)
    app.extensions["service"] = service
    app.config["MAX_CONTENT_LENGTH"] = body_limit(settings.max_prompt_tokens)
    app.url_map.strict_slashes = False
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_error_handler(Exception, errors.respond)
    app.register_blueprint(probes.blueprint(settings, service))
    app.register_blueprint(ndjson.blueprint(gate))
    app.register_blueprint(texts.blueprint(gate))
    app.register_blueprint(decisions.blueprint(gate))
    app.register_blueprint(openai.blueprint(gate))
    app.register_blueprint(tokens.blueprint(gate))
    app.register_blueprint(telemetry.blueprint(service))
    app.before_request(partial(check_access, settings))  # after telemetry has started its clock
    app.add_url_rule("/", "page", lambda: app.send_static_file("index.html"))
    app.add_url_rule("/openapi.json", "openapi", openapi.document)
    app.after_request(_compress_page)

    @app.after_request
    def secure(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    if origins := settings.cors_origins:
        # Patterns of our own, as flask-cors would guess that an IPv6 address is one.
        allowed = "*" if "*" in origins else [re.compile(re.escape(origin) + r"\Z") for origin in origins]
        CORS(app, origins=allowed, send_wildcard=True, always_send=False, expose_headers=["Retry-After"], max_age=3600)
    if settings.proxy_hops:
        app.wsgi_app = ProxyFix(app.wsgi_app, x_for=settings.proxy_hops, x_proto=0)  # type: ignore[method-assign]

    service.start()
    if wait:
        service.wait()
    return app


def _compress_page(response: Response) -> Response:
    if request.endpoint in ("page", "static") and response.status_code == 200:
        response.vary.add("Accept-Encoding")
        if request.accept_encodings["gzip"]:
            response.direct_passthrough, response.content_encoding = False, "gzip"
            response.data = gzip.compress(response.data, mtime=0)
    return response


def _start_logging() -> None:
    """In gunicorn's format, unless the host has set up logging of its own."""
    logging.basicConfig(
        format="[%(asctime)s] [%(process)d] [%(levelname)s] %(message)s", datefmt="%Y-%m-%d %H:%M:%S %z"
    )
    logging.getLogger("lfm2_diffusion").setLevel(logging.INFO)
