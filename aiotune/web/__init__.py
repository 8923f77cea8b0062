"""Tuning over HTTP, with a dashboard: `create_app(engine, tasks)`. Needs the extra `web`."""

from aiotune.core.imports import require_extra

require_extra("Serving", "web", "fastapi", "prometheus_client", "uvicorn")

from aiotune.web.app import create_app  # noqa: E402

__all__ = ["create_app"]
