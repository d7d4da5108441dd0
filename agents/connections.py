"""HTTP for agents. Each request has a connection of its own.

httpx's pool takes quadratic time in the requests that wait on it, and it cannot outlive a rollout's event loop.
"""

from functools import cache
from typing import Any

import httpx

from ..envs import UsageError

_tls = cache(httpx.create_ssl_context)


def client_options(timeout: float, key: str = "", **options: Any) -> dict[str, Any]:
    """Arguments for an httpx client that serves one request."""
    headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
    return {"timeout": httpx.Timeout(timeout, connect=min(timeout, 10)), "headers": headers, "verify": _tls()} | options


def checked_address(address: str, setting: str) -> str:
    """`address` without a final slash. Settings are written to files, so it may hold no secret."""
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise UsageError(f"{setting} must be like http://host:8000/path, without a password or a query")
    return address.rstrip("/")
