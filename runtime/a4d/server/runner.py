"""Runs an application on uvicorn, with a timeout for request headers and a graceful shutdown."""

import asyncio
import signal
import socket
import sys
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from a4d.errors import A4dError, format_error

HEADER_TIMEOUT_SECONDS = 10
# After SIGTERM, requests are still served for this long, and each response closes its connection.
DRAIN_SECONDS = 1
BACKLOG = 2048


class HeaderTimeoutProtocol(HttpToolsProtocol):
    """uvicorn's keep-alive timeout neither covers a new connection nor survives a request's first byte."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    def on_headers_complete(self) -> None:
        self._cancel_header_timer()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:  # no pipelined request has started
            self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        self._cancel_header_timer()
        self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.abort)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()


def run_server(app: FastAPI, host: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT, and return once every accepted request has its response.

    Args:
        app: An application from `create_app`.
        host: The address to listen on.
        port: The port to listen on, or 0 for a free one.

    Raises:
        A4dError: The address cannot be bound.
    """
    family, url_host = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise A4dError(f"cannot listen on {url_host}:{port}: {format_error(error)}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        http=HeaderTimeoutProtocol,
        ws="none",
        backlog=BACKLOG,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_lame_duck=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    app.state.is_stopping = lambda: server.should_exit
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises the signal again after its shutdown
    print(f"listening on http://{url_host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    with listener:
        server.run([listener])
