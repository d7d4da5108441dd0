"""HTTP for vLLM servers. Each request has a connection of its own.

httpx's pool takes quadratic time in the requests that wait on it, and it cannot outlive a rollout's event loop.
"""

from functools import cache
from typing import Any

import httpx

_tls = cache(httpx.create_ssl_context)


def client_options(timeout: float, key: str = "", **options: Any) -> dict[str, Any]:
    """Arguments for an httpx client that serves one request."""
    headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
    return {"timeout": httpx.Timeout(timeout, connect=min(timeout, 10)), "headers": headers, "verify": _tls()} | options
