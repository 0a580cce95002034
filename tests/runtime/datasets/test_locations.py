"""Reads from real S3 and HTTP servers on loopback."""

import os
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shard_support import build_samples, call_cli, call_score, read_files, write_files, write_tar, write_zip
from support import ROOT, assert_usage_error, parse_rows


@pytest.fixture
def s3_server(monkeypatch, tmp_path):
    """Serve the working directory, in which `data` is a bucket. The client gets no other endpoint or credentials."""
    if not (rclone := shutil.which("rclone", path=f"{ROOT}/build/s3-server/bin{os.pathsep}{os.environ['PATH']}")):
        pytest.skip("run `make build/s3-server` first, as `make test` does")
    import s3fs

    options = ["--addr", "127.0.0.1:0", "--auth-key", "test,dummy", "--config", "", "--dir-cache-time", "0s"]
    with subprocess.Popen([rclone, "serve", "s3", tmp_path, *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            endpoint = next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+", line)))
            for name in [name for name in os.environ if re.match("AWS_|FSSPEC_|(HTTPS?|ALL)_PROXY", name, re.I)]:
                monkeypatch.delenv(name)
            settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "dummy"}
            settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
            for name, value in (settings | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
                monkeypatch.setenv(f"AWS_{name}", value)
            s3fs.S3FileSystem.clear_instance_cache()
            yield
        finally:
            server.terminate()


def test_s3_prefix_is_scanned_and_filtered_as_the_local_directory(s3_server, images):
    write_files(Path("data"), {"loose/a.png": images[0], "loose/b": images[1], "loose/b.txt": b"caption"})
    write_tar(Path("data/a.tar.gz"), build_samples(images[:2]), "w:gz")
    write_zip(Path("data/b.zip"), build_samples(images[:2]))
    pq.write_table(pa.table({"png": images[:2]}), "data/c.parquet")
    for name, path in [("local", "data"), ("remote", "s3://data/")]:
        assert call_score(path, "-o", f"{name}.jsonl").returncode == 0
        assert "kept: 4, dropped: 4" in call_cli("filter", f"{name}.jsonl", "-o", name).stdout
    assert Path("remote.jsonl").read_text() == Path("local.jsonl").read_text().replace('"data/', '"s3://data/')
    assert read_files(Path("remote")) == read_files(Path("local"))

    rows = parse_rows(call_score("s3://data/*.zip", "s3://data/missing.tar", "--format", "jsonl"))
    assert [(row["path"], row["status"]) for row in rows] == [
        *[("s3://data/b.zip", "ok")] * 2,
        ("s3://data/missing.tar", "error"),
    ]
    write_zip(Path("data/b.zip"), build_samples(images[:3]))
    assert_usage_error(call_cli("filter", "remote.jsonl", "-o", "again"), "s3://data/b.zip", "changed")


def test_http_server_without_range_requests_streams_a_tar_and_an_image(images):
    write_tar(Path("data/a.tar"), build_samples(images * 3))
    write_files(Path("data"), {"a.png": images[1]})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in ("a.tar", "a.png?a=1", "missing.png")]
            *rows, missing = parse_rows(call_score(*urls, "--format", "jsonl"))
        finally:
            server.shutdown()
    assert [row["adversarial"] for row in rows] == [False, True, False] * 6 + [True] and "404" in missing["error"]
