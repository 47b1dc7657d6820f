"""The endpoint's library, and the HTTP client under it. They are slow to import."""

import asyncio
import ipaddress
import socket
import threading
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai

from engine.core.control import Interrupted
from engine.settings import RewardSettings

# The library adds others from OPENAI_* variables, which were not meant for this endpoint.
_SENT_HEADERS = (
    *("host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"),
    "x-stainless-raw-response",
)
_ssl_context = cache(httpx2.create_ssl_context)


async def post(reward: RewardSettings, key: str, closed: threading.Event, content: Any, options: Any) -> object:
    """The body of the reply. No try begins once the judge is `closed`."""
    http = _Client(reward.url or "", key, reward.timeout, closed)
    async with openai.AsyncOpenAI(
        base_url=reward.url, api_key="unused", timeout=reward.timeout, max_retries=reward.retries, http_client=http
    ) as client:
        response = await client.chat.completions.with_raw_response.create(
            model=reward.model or "", messages=[{"role": "user", "content": content}], extra_body=options
        )
    return body_of(response.http_response)


def body_of(response: httpx2.Response) -> object:
    try:
        return response.json()
    except (ValueError, RecursionError):
        return response.text


class _Client(httpx2.AsyncClient):
    """`seconds` limits each try as a whole. HTTP's own limits are on each read, which trickled bytes never reach."""

    def __init__(self, url: str, key: str, seconds: float, closed: threading.Event) -> None:
        # A client that is given its transport uses no proxy.
        direct = httpx2.AsyncHTTPTransport(verify=_ssl_context()) if is_on_this_machine(url) else None
        super().__init__(verify=_ssl_context(), transport=direct, follow_redirects=False)
        self._key, self._seconds, self._closed = key, seconds, closed

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if self._closed.is_set():
            raise Interrupted
        for name in set(request.headers).difference(_SENT_HEADERS):
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"
        options["stream"] = False  # So that the body is read within the limit.
        try:
            async with asyncio.timeout(self._seconds):
                response = await super().send(request, **options)
        except TimeoutError:
            raise httpx2.ReadTimeout("timed out", request=request) from None
        if response.is_success and (status := _status_of_error_in(body_of(response))):
            # The library then retries it, or not, as it would that status.
            response.extensions["sent_status"], response.status_code = response.status_code, status
        return response


def is_on_this_machine(url: str) -> bool:
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:  # This reads every way to write an address, such as 127.1, and looks nothing up.
        address = ipaddress.ip_address(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    except (OSError, ValueError):
        return host.rpartition(".")[2] == "localhost" or host == socket.gethostname().lower()
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _status_of_error_in(body: Any) -> int | None:
    """A gateway sends 200 before its model has answered, and can then tell of a failure only in the body."""
    match body:
        case {"choices": [dict(choice), *_]} if not body.get("error"):
            error = choice.get("error") or choice.get("finish_reason") == "error"
        case dict():
            error = body.get("error") or True
        case _:
            error = None
    if not error:
        return None
    code = str(error.get("code") or error.get("status")) if isinstance(error, dict) else ""
    return int(code) if code.isdecimal() and 400 <= int(code) < 600 else 502
