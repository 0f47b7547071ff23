"""The Flask app: the page, the NDJSON and OpenAI routes, health and metrics. No tensors."""

from lfm2_diffusion.web.app import create_app

__all__ = ["create_app"]
