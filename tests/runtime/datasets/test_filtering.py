import json
import os
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shard_support import (
    build_samples,
    call_cli,
    call_score,
    read_archive,
    read_files,
    write_files,
    write_tar,
    write_zip,
)
from support import assert_usage_error, parse_rows


def scan_and_filter(*options, scores="scores.jsonl"):
    call_score("data", "-o", scores)
    return call_cli("filter", scores, "-o", "filtered", *options)


def remove_samples(members, *stems):
    return {name: content for name, content in members.items() if name.partition(".")[0] not in stems}


@pytest.mark.parametrize("name", ["train.tar", "train.tar.gz"])
def test_webdataset_writes_the_shard_and_loads_the_filtered_one(images, name):
    import webdataset

    samples = [
        {"__key__": f"s{index}", "png": png, "txt": b"a", "meta.json": b"{}"} for index, png in enumerate(images)
    ]
    samples[2]["mask.png"] = b"junk"
    with webdataset.TarWriter(f"data/{name}") as writer:
        for sample in samples:
            writer.write(sample)
    before = read_files(Path("data"))
    process = scan_and_filter()
    assert "kept: 3, dropped: 4 (flagged: 2, same sample: 1, unscored: 1)" in process.stdout
    loaded = webdataset.WebDataset(f"filtered/{name}", shardshuffle=False)
    assert [{key: sample[key] for key in samples[0]} for sample in loaded] == [samples[index] for index in (0, 3, 5)]
    assert Path("filtered", name).read_bytes()[:2] == before[name][:2] and read_files(Path("data")) == before


def test_datasets_writes_the_parquet_shard_and_loads_the_filtered_one(hugging_face, images):
    features = hugging_face.Features(
        {"image": hugging_face.Image(), "label": hugging_face.ClassLabel(names=list("abcdef"))}
    )
    columns = {"image": [{"bytes": png, "path": "a.png"} for png in images], "label": range(6)}
    hugging_face.Dataset.from_dict(columns, features).to_parquet("data/train.parquet", batch_size=4)
    rows = parse_rows(call_score("data", "--format", "jsonl"))
    assert [row["member"] for row in rows if row["adversarial"]] == [1, 4] and "column" not in rows[0]
    assert scan_and_filter(scores="scores.csv").returncode == 0
    loaded = hugging_face.Dataset.from_parquet("filtered/train.parquet")
    assert (
        loaded.features == features and list(loaded["label"]) == [0, 2, 3, 5] and loaded[0]["image"].size == (224, 224)
    )
    source = pq.read_table("data/train.parquet")
    assert pq.read_table("filtered/train.parquet").equals(source.take([0, 2, 3, 5]), check_metadata=True)


@pytest.mark.parametrize("table", ["metadata.jsonl", "metadata.csv"])
def test_datasets_loads_a_filtered_image_folder(hugging_face, images, table):
    rows = [{"file_name": f"{index}.png", "text": f"line\n{index}"} for index in range(3)]
    lines = (
        map(json.dumps, rows) if "json" in table else ["file_name,text", *('{},"{}"'.format(*r.values()) for r in rows)]
    )
    write_files(Path("data/train"), {f"{i}.png": images[i] for i in range(3)} | {table: "\n".join(lines).encode()})
    assert scan_and_filter().returncode == 0
    assert list(hugging_face.load_dataset("imagefolder", data_dir="filtered")["train"]["text"]) == [
        "line\n0",
        "line\n2",
    ]


@pytest.mark.parametrize("container", ["directory", "zip"])
def test_loose_and_zipped_images_are_dropped_with_their_own_captions(images, container):
    dropped = {"a/x.png": images[1], "a/x.txt": b"1", "a/x.png.json": b"2", "a/clip.mp4": b"3"}
    kept = {"a/x.v2.png": images[0], "a/x.v2.txt": b"4", "b/x.txt": b"5", "README.md": b"6"}
    if container == "zip":
        write_zip(Path("data/a.zip"), dropped | kept)
    else:
        write_files(Path("data"), dropped | kept)
    assert scan_and_filter().returncode == 0
    assert (read_archive(Path("filtered/a.zip")) if container == "zip" else read_files(Path("filtered"))) == kept


def test_captions_that_a_shell_pattern_names_do_not_drop_their_images(images):
    write_files(Path("data"), files := build_samples(images[:2]))
    call_score(*sorted(Path("data").iterdir()), "-o", "scores.jsonl")
    call_cli("filter", "scores.jsonl", "-o", "filtered")
    assert read_files(Path("filtered")) == remove_samples(files, "1")


def test_filtered_tar_has_the_bytes_of_one_written_without_the_sample(images):
    info = tarfile.TarInfo("é" * 120 + ".png")
    info.uname, info.mtime, info.pax_headers = "owner", 12.5, {"comment": "kept"}
    members = [("1.txt", b"first"), (info, images[0]), ("1.png", images[1]), ("2.png", images[2]), ("1.cls", b"last")]
    write_tar(Path("data/a.tar"), members, pax_headers={"source": "global"})
    write_tar(Path("expected.tar"), members[1::2], pax_headers={"source": "global"})
    scan_and_filter()
    assert Path("filtered/a.tar").read_bytes() == Path("expected.tar").read_bytes()


@pytest.mark.parametrize(("write", "name"), [(write_tar, "a.tar"), (write_zip, "a.zip")])
def test_truncated_shard_keeps_its_complete_samples(images, write, name):
    members = build_samples(images[:4])
    path = write(Path("data", name), members)
    path.write_bytes(path.read_bytes()[: -len(images[3]) // 2])
    assert "before the damage" in scan_and_filter().stderr
    assert read_archive(Path("filtered", name)) == remove_samples(members, "1", "3")


@pytest.mark.parametrize(
    "decisions",
    [
        '{"path": "data/a.tar", "member": "1.png", "decision": "keep"}\n\n'
        '{"path": "data/a.tar", "member": "2.png", "decision": "drop"}',
        "\ufeffMy review\r\nPath;Member;Decision\r\ndata/a.tar;1.png;Keep\r\n;;\r\ndata/a.tar;2.png; DROP\r\n",
    ],
    ids=["jsonl", "spreadsheet"],
)
def test_decisions_override_the_verdicts(images, decisions):
    write_tar(Path("data/a.tar"), members := build_samples(images))
    Path("decisions").write_text(decisions)
    assert scan_and_filter("--decisions", "decisions").returncode == 0
    assert read_archive(Path("filtered/a.tar")) == remove_samples(members, "2", "4")


def test_decision_that_matches_no_row_is_refused(images):
    write_files(Path("data"), {"a.png": images[0]})
    Path("typo.csv").write_text("path,decision\ndata/b.png,drop")
    Path("maybe.csv").write_text("path,decision\ndata/a.png,maybe")
    assert_usage_error(scan_and_filter("--decisions", "typo.csv"), "data/b.png matches no row")
    assert_usage_error(scan_and_filter("--decisions", "maybe.csv"), "row 1", "keep or drop")


def test_rows_may_be_reordered_and_an_image_without_one_is_dropped(images):
    write_tar(Path("data/a.tar"), members := build_samples(images))
    call_score("data", "-o", scores := Path("scores.jsonl"))
    scores.write_text("\n".join(scores.read_text().splitlines()[:0:-1]))
    call_cli("filter", scores, "-o", "filtered")
    assert read_archive(Path("filtered/a.tar")) == remove_samples(members, "0", "1", "4")


@pytest.mark.parametrize("change", ["caption", "image with the old time", "loose file"])
def test_changed_input_is_refused_and_nothing_is_written(images, change):
    shard = write_tar(Path("data/b.tar"), build_samples(images[:2]))
    write_files(Path("data"), {"a.png": images[0]})
    call_score("data", "-o", "scores.jsonl")
    status, content = shard.stat(), shard.read_bytes()
    if change == "caption":
        shard.write_bytes(content.replace(b"caption", b"Caption"))
    elif change == "loose file":
        Path("data/a.png").write_bytes(images[1])
    else:
        shard.write_bytes(content.replace(images[0], images[0][:-1] + b"?"))
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_usage_error(call_cli("filter", "scores.jsonl", "-o", "filtered"), "changed since the scan")
    assert sorted(path.name for path in Path().iterdir()) == ["data", "scores.jsonl", "scores.jsonl.manifest"]


def test_output_directory_must_be_new_and_outside_the_input(images):
    write_tar(Path("data/a.tar"), build_samples(images[:2]))
    write_files(Path("used"), {"a.tar": b"precious"})
    Path("link").symlink_to("data")
    call_score("data", "-o", "scores.jsonl")
    before = read_files(Path())
    for output, cause in [("data", "inside the input"), ("link/out", "inside the input"), ("used", "not an empty")]:
        assert_usage_error(call_cli("filter", "scores.jsonl", "-o", output), cause)
    assert read_files(Path()) == before


@pytest.mark.parametrize("scores", ["scores.jsonl", "scores.csv"])
def test_unusual_names_stay_inside_their_shard_and_the_output(images, tmp_path, scores):
    names = ["../../up.png", f"{tmp_path}/absolute.png", "=a\n\udcff.png"]
    write_tar(Path("data/\udcff\n.tar"), dict.fromkeys(names, images[0]) | {"1.png": images[1]})
    assert scan_and_filter(scores=scores).returncode == 0
    assert list(read_archive(Path("filtered/\udcff\n.tar"))) == names and not list(tmp_path.parent.glob("*.png"))
    assert set(read_files(tmp_path)) == {"data/\udcff\n.tar", "filtered/\udcff\n.tar", scores, f"{scores}.manifest"}


def test_equal_names_from_two_arguments_keep_their_directories_from_any_working_directory(images, monkeypatch):
    write_files(Path("data"), files := {"train/a.png": images[0], "test/a.png": images[2]})
    call_score("data/train", "data/test/a.png", "data/train", "-o", "scores.jsonl")
    monkeypatch.chdir("data")
    assert call_cli("filter", "../scores.jsonl", "-o", "../filtered").returncode == 0
    assert read_files(Path("../filtered")) == files


def test_redirected_or_unfinished_scan_is_refused(images):
    write_files(Path("data"), {"a.png": images[0]})
    call_score("data", "-o", "scores.jsonl")
    manifest = Path("scores.jsonl.manifest")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"is_complete": False}))
    assert_usage_error(call_cli("filter", "scores.jsonl", "-o", "filtered"), "unfinished", "--resume")
    manifest.unlink()
    assert_usage_error(call_cli("filter", "scores.jsonl", "-o", "filtered"), "a4d score -o")
