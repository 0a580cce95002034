import csv
import io
import json
import random
import subprocess
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from a4d.datasets import scoring
from a4d.datasets.inputs import list_files
from shard_support import build_samples, call_score, load_rows, write_files, write_tar, write_zip
from support import A4D, ROOT, assert_usage_error, encode_image, parse_rows, wait_until


@pytest.fixture
def mixed_data(images):
    write_tar(Path("data/a.tar"), build_samples(images[:3]))
    write_files(Path("data"), {"b.png": images[0], "c.tar": Path("data/a.tar").read_bytes()[: len(images[0]) + 4000]})
    write_zip(Path("data/d.zip"), {"=1\n.png": images[1], "2.png": images[2]})
    pq.write_table(pa.table({"png": images[:2]}), "data/e.parquet")


def test_directory_scan_scores_shards_as_loose_files_and_reports_what_it_cannot_read(detector, images):
    write_tar(Path("data/a.tar"), build_samples(images))
    unreadable = {"clip.mp4": b"\0\0\0\x18ftypmp42", "more.7z": b"7z\xbc\xaf", "x.tfrecord-00000-of-00001": b"1"}
    write_files(Path("data"), {"cover.png": images[0], "labels.json.gz": b"\x1f\x8b\x08"} | unreadable)
    process = call_score("data", "--format", "jsonl", "--fail-on-adversarial")
    rows = parse_rows(process)
    assert [(row["path"], row["member"]) for row in rows[:6]] == [("data/a.tar", f"{index}.png") for index in range(6)]
    assert [row["score"] for row in rows[:6]] == pytest.approx([detector.score(png).score for png in images], abs=1e-3)
    assert [row["path"] for row in rows if row["status"] == "error"] == [f"data/{name}" for name in unreadable]
    assert process.returncode == 3 and process.stderr.splitlines() == [
        "skipped 1 file that is not an image",
        "images scored: 7, errors: 3, flagged: 2, expected false alarms: 0.1 (1% of the images)",
    ]


def test_flagged_only_limits_what_is_printed_and_not_the_file(images):
    write_tar(Path("a.tar"), build_samples([*images[:3], b"junk"]))
    process = call_score("a.tar", "--flagged-only", "--format", "csv", "-o", "scores.csv")
    assert [row["member"] for row in csv.DictReader(io.StringIO(process.stdout))] == ["1.png", "3.png"]
    assert len(Path("scores.csv").read_text().splitlines()) == 5 and process.returncode == 1


def test_each_row_names_its_own_figure(images):
    write_tar(Path("a.tar"), [("a.png", images[0]), ("a.png", images[1]), ("../../b.png", images[2])])
    rows = parse_rows(call_score("a.tar", "--explain", "why", "--format", "jsonl"))
    assert sorted(Path(row["figure"]) for row in rows) == sorted(Path("why").iterdir()) and len(rows) == 3


def test_no_row_is_lost_when_the_byte_bound_restarts_the_stream(detector, mixed_data, monkeypatch):
    expected = [(row.name, row.is_clean) for row in scoring.score_files(detector, list_files(["data"]))]
    monkeypatch.setattr(scoring, "MAX_PENDING_BYTES", 1)
    assert [(row.name, row.is_clean) for row in scoring.score_files(detector, list_files(["data"]))] == expected


def test_shard_that_fails_within_its_skipped_rows_does_not_consume_the_next_files(detector, mixed_data):
    rows = scoring.score_files(detector, list_files(["data/c.tar", "data/b.png"]), skip_count=3)
    assert [(row.name, row.is_clean) for row in rows] == [("data/c.tar", False), ("data/b.png", True)]


@pytest.mark.parametrize("name", [pytest.param("scores.jsonl", marks=pytest.mark.soak), "data/scores.csv"])
def test_resume_after_any_row_or_within_one_gives_the_same_file(mixed_data, name):
    unbroken = call_score("data", "-o", name)
    expected, length = Path(name).read_bytes(), 0
    for index, line in enumerate([*expected.splitlines(keepends=True), b""]):
        Path(name).write_bytes(expected[: length + index % 2 * len(line) // 2])
        resumed = call_score("data", "-o", name, "--resume")
        assert Path(name).read_bytes() == expected
        assert (resumed.returncode, resumed.stderr.splitlines()[-1]) == (1, unbroken.stderr.splitlines()[-1])
        length += len(line)


@pytest.mark.slow
def test_scan_killed_at_ten_random_moments_gives_the_rows_of_an_unbroken_one(clean_pixels):
    tiles = [encode_image(clean_pixels[index % 6, index : index + 32, :32]) for index in range(150)]
    write_tar(Path("data/a.tar.gz"), build_samples(tiles), "w:gz")
    write_files(Path("data/b"), build_samples(tiles))
    write_zip(Path("data/c.zip"), build_samples(tiles))
    call_score("data", "-o", "unbroken.jsonl")
    scores, rng = Path("scores.jsonl"), random.Random(0)
    command = [*A4D, "score", "data", "--backend", "cpu", "--threads", "1", "-o", scores, "--resume"]
    for size in sorted(rng.sample(range(Path("unbroken.jsonl").stat().st_size * 9 // 10), 10)):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as scan:
            size = max(size, scores.stat().st_size if scores.exists() else 0)
            wait_until(lambda size=size: scan.poll() is not None or (scores.exists() and scores.stat().st_size > size))
            time.sleep(rng.uniform(0, 0.005))
            scan.kill()
    assert call_score("data", "-o", scores, "--resume").returncode == 0
    assert load_rows(scores) == load_rows(Path("unbroken.jsonl"))


def test_resume_refuses_another_detector_rate_or_input_and_keeps_the_rows(mixed_data, images):
    call_score("data", "-o", "scores.jsonl")
    expected, resume = Path("scores.jsonl").read_bytes(), ("-o", "scores.jsonl", "--resume")
    assert_usage_error(call_score(ROOT / "tests/runtime/model/saved/format-1.onnx", "data", *resume), "detector")
    assert_usage_error(call_score("data", *resume, "--false-alarm", 0.05), "rate was 0.01", "0.05")
    assert_usage_error(call_score("data/a.tar", *resume), "b.png", "not an input")
    assert_usage_error(call_score("data", "--resume"), "-o FILE")
    write_tar(Path("data/a.tar"), build_samples(images[:1]))
    assert_usage_error(call_score("data", *resume), "a.tar changed")
    assert Path("scores.jsonl").read_bytes() == expected


def test_output_replaces_neither_an_input_nor_an_unfinished_scan(mixed_data, images):
    assert_usage_error(call_score("data", "-o", "data/b.png"), "cannot replace")
    Path("data/labels.csv").write_text("a,b")
    assert "cannot replace" in call_score("data", "-o", "data/labels.csv").stderr
    assert Path("data/b.png").read_bytes() == images[0] and Path("data/labels.csv").read_text() == "a,b"
    call_score("data/b.png", "-o", "scores.jsonl")
    manifest = Path("scores.jsonl.manifest")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"is_complete": False}))
    assert_usage_error(call_score("data/b.png", "-o", "scores.jsonl"), "unfinished", "--resume")
