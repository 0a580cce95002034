import json
from contextlib import contextmanager

import pytest

from support import A4D, start_server

API_KEY = "test-key"


@contextmanager
def start_logged_server(log_path, *command):
    with start_server("sh", "-c", 'exec "$@" > "$0"', log_path, *command) as started:
        yield started


@pytest.fixture(scope="session")
def audit_log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("audit") / "default.jsonl"


@pytest.fixture
def read_audit_log(audit_log_path):
    def read_records(request_id):
        records = map(json.loads, audit_log_path.read_text().splitlines())
        return [record for record in records if record["request_id"] == request_id]

    return read_records


@pytest.fixture(scope="session")
def server(audit_log_path):
    """A server with the default options."""
    with start_logged_server(audit_log_path, *A4D, "serve") as started:
        yield started


@pytest.fixture
def client(server):
    return server[0]


@pytest.fixture(scope="session")
def keyed_client(audit_log_path):
    """A client, with the key, of a server that is configured through its environment and sanitizes every image."""
    variables = f"A4D_API_KEY={API_KEY}\n", "A4D_SANITIZE_ALL=true", "A4D_MAX_IMAGES=50"
    command = "env", *variables, "A4D_MAX_BYTES=2000000", *A4D, "serve", "--backend", "cpu", "--max-images", 3
    with start_logged_server(audit_log_path.with_name("keyed.jsonl"), *command) as (client, _):
        client.headers["x-api-key"] = API_KEY
        yield client
