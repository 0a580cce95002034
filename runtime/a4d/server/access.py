"""The API key, and the id of each request."""

import hashlib
import hmac
import ipaddress
import os
import random
import re
import socket

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from a4d.errors import A4dError
from a4d.server import API_KEY_VARIABLE

PUBLIC_PATHS = {"/", "/page.js", "/page.css", "/healthz", "/readyz", "/openapi.json"}
REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")


def read_api_key() -> str | None:
    """A secret that was saved from a file often ends with a newline, which no header can hold."""
    return os.environ.get(API_KEY_VARIABLE, "").strip() or None


def check_loopback(host: str) -> None:
    """Refuse a `host` that other machines can reach."""
    addresses = socket.getaddrinfo(host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    if not all(ipaddress.ip_address(address[4][0]).is_loopback for address in addresses):
        raise A4dError(
            f"host {host!r} is not a loopback address, so it needs an API key; "
            f"set {API_KEY_VARIABLE}, or pass --allow-unauthenticated"
        )


class AccessMiddleware:
    """Gives each request an id, and refuses it before its body is read if it lacks the key."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        # Digests have one length, so the comparison does not reveal the key's.
        self._key_digest = hashlib.sha256(os.fsencode(api_key)).digest() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        if not REQUEST_ID.fullmatch(request_id := headers.get(b"x-request-id", b"")):
            request_id = b"%032x" % random.getrandbits(128)  # no secret, so it needs no system call
        scope["request_id"] = request_id.decode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        app = self._app
        if scope["path"] not in PUBLIC_PATHS and not self._is_authorized(headers):
            detail = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `X-API-Key: KEY`"
            app = JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send_with_id)

    def _is_authorized(self, headers: dict[bytes, bytes]) -> bool:
        if (expected := self._key_digest) is None:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = [headers.get(b"x-api-key", b""), token.strip() if scheme.lower() == b"bearer" else b""]
        return any(hmac.compare_digest(hashlib.sha256(key).digest(), expected) for key in keys)
