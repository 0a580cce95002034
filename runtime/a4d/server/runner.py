"""Runs an application on uvicorn, with a graceful shutdown."""

import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from a4d.errors import A4dError, format_error
from a4d.server.access import check_loopback
from a4d.server.audit import send_audit_log_to_stdout
from a4d.server.protocol import HEADER_TIMEOUT_SECONDS, HttpProtocol

# After SIGTERM, requests are still served for this long, and each response closes its connection.
DRAIN_SECONDS = 1
BACKLOG = 2048


def run_server(app: FastAPI, host: str, port: int, allow_unauthenticated: bool = False) -> None:
    """Serve until SIGTERM or SIGINT, and return once every accepted request has its response.

    The audit log goes to standard output.

    Args:
        app: An application from `create_app`.
        host: The address to listen on.
        port: The port to listen on, or 0 for a free one.
        allow_unauthenticated: Whether an application without an API key may listen beyond loopback.

    Raises:
        A4dError: The address cannot be bound, or needs an API key.
    """
    family, url_host = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        if not (app.state.has_api_key or allow_unauthenticated):
            check_loopback(host)
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise A4dError(f"cannot listen on {url_host}:{port}: {format_error(error)}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        http=HttpProtocol,
        ws="none",
        backlog=BACKLOG,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=HEADER_TIMEOUT_SECONDS,  # above httpx's 5 seconds, so that the client closes first
        timeout_lame_duck=DRAIN_SECONDS,
    )
    send_audit_log_to_stdout()
    server = uvicorn.Server(config)
    app.state.is_stopping = lambda: server.should_exit
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises the signal again after its shutdown
    print(f"listening on http://{url_host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    with listener:
        server.run([listener])
