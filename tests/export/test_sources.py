"""sources.toml, and fetching its entries from local Git repositories."""

import re
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from a4d.errors import A4dError
from a4d_export import fetch
from a4d_export.partial_clone import PartialClone
from a4d_export.sources import ROLES, SourceEntry, list_sources, read_entries

PHOTO_COUNT = 6
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5000\n"


def run_git(repository: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", repository, *identity, *arguments], text=True).strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository whose second commit replaces every photo of the first."""
    root = tmp_path_factory.mktemp("server") / "owner" / "name"
    for name in ("photos", "other"):
        (root / name).mkdir(parents=True)
    run_git(root, "init", "--quiet")
    run_git(root, "config", "uploadpack.allowFilter", "true")
    run_git(root, "config", "uploadpack.allowAnySHA1InWant", "true")
    random = np.random.default_rng(0)
    for index in range(PHOTO_COUNT):
        Image.fromarray(random.integers(0, 256, (20 + index, 40, 3), np.uint8)).save(root / f"photos/{index}.png")
    (root / "other/duplicate.png").write_bytes((root / "photos/0.png").read_bytes())
    (root / "other/pointer.png").write_text(LFS_POINTER)
    (root / "other/link.png").symlink_to("../photos/1.png")
    Image.new("RGB", (8, 8)).save(root / "other/.a: é?.png")
    (root / "other/large.png").write_bytes((root / "photos/1.png").read_bytes().ljust(fetch.MAX_FILE_BYTES, b"\0"))
    run_git(root, "add", ".")
    run_git(root, "commit", "--quiet", "--message=first")
    for index in range(PHOTO_COUNT):
        Image.new("L", (9, 9), index).save(root / f"photos/{index}.png")
    run_git(root, "commit", "--quiet", "--all", "--message=second")
    return root


@pytest.fixture(scope="module")
def base_url(repository):
    return repository.parents[1].as_uri()


@pytest.fixture(scope="module")
def entry(repository):
    commit = run_git(repository, "rev-parse", "HEAD~")
    return SourceEntry("photos", "test", "Photos", "Nobody", "owner/name", commit, r"photos/.*\.png", PHOTO_COUNT)


def list_stems(directory: Path) -> list[str]:
    return sorted(path.name.rsplit("-", 1)[0] for path in directory.iterdir())


def test_command_fetches_the_pinned_commit_for_one_role(repository, base_url, entry, tmp_path):
    sources_file = tmp_path / "sources.toml"
    entries = [replace(entry, weight=2.5), replace(entry, directory="unused", role="training")]
    tables = ["".join(f"{key} = {value!r}\n" for key, value in asdict(each).items()) for each in entries]
    sources_file.write_text("".join(f"[[source]]\n{table}" for table in tables).replace("\\\\", "\\"))
    data = tmp_path / "data"
    fetch.main(["--data", str(data), "--role", "test", "--base-url", base_url, "--sources", str(sources_file)])

    [source] = list_sources(data, "test", sources_file)
    assert (source.name, source.kind, source.weight) == ("photos", "Photos", 2.5)
    expected = [run_git(repository, "rev-parse", f"HEAD~:photos/{index}.png") for index in range(PHOTO_COUNT)]
    assert run_git(repository, "hash-object", *map(str, source.paths)).split() == expected
    assert [path.name for path in data.iterdir()] == ["photos"]
    with pytest.raises(A4dError, match="unused: expected 6 files, found 0; run `make data"):
        list_sources(data, "training", sources_file)


def test_skips_duplicates_links_large_files_and_lfs_pointers(base_url, entry, tmp_path):
    everything = replace(entry, pattern=".*", count=PHOTO_COUNT + 1)
    fetch.fetch_source(everything, tmp_path, base_url)
    assert list_stems(tmp_path / "photos") == [*"012345", "a____"]
    with pytest.raises(A4dError, match="7 eligible files, expected count=8"):
        fetch.fetch_source(replace(everything, directory="more", count=PHOTO_COUNT + 2), tmp_path, base_url)
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"start": 1, "step": 3}, ["1", "4"]), ({"min_side": 22, "max_megapixels": 0.00095}, ["2", "3"])],
)
def test_slice_and_size_limits_select_files(base_url, entry, tmp_path, fields, expected):
    fetch.fetch_source(replace(entry, count=2, **fields), tmp_path, base_url)
    assert list_stems(tmp_path / "photos") == expected


def test_count_takes_the_lowest_object_ids_that_are_not_excluded(repository, base_url, entry, tmp_path):
    stems = {run_git(repository, "rev-parse", f"HEAD~:photos/{stem}.png"): stem for stem in "012345"}
    lowest, second, third = sorted(stems)[:3]
    fetch.fetch_source(replace(entry, count=2, exclude=lowest[:6]), tmp_path, base_url)
    assert list_stems(tmp_path / "photos") == sorted([stems[second], stems[third]])


def test_only_requested_blobs_are_downloaded(base_url, entry, tmp_path):
    clone = PartialClone(tmp_path, f"{base_url}/{entry.repository}", entry.commit)
    blob = clone.fetch_tree()[-1]
    clone.fetch_contents([blob])
    objects = run_git(tmp_path, "--git-dir=.", "cat-file", "--batch-all-objects", "--batch-check").splitlines()
    assert [line.split()[0] for line in objects if " blob " in line] == [blob.object_id]
    assert sum(" commit " in line for line in objects) == 1


def test_failed_source_does_not_stop_others_and_second_run_resumes(base_url, entry, tmp_path, caplog):
    retried = replace(entry, directory="retried")
    with pytest.raises(A4dError, match="could not fetch retried;"):
        fetch.fetch_sources([replace(retried, repository="owner/absent"), entry], tmp_path, base_url)
    assert "owner/absent" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]

    fetch.fetch_sources([retried, replace(entry, repository="owner/absent")], tmp_path, base_url)
    assert list_stems(tmp_path / "retried") == list_stems(tmp_path / "photos")


def test_existing_directory_with_other_files_is_refused_and_kept(base_url, entry, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/own.png").write_bytes(b"own")
    with pytest.raises(A4dError, match="has 1 files, expected 6"):
        fetch.fetch_source(entry, tmp_path, base_url)
    assert (tmp_path / "photos/own.png").read_bytes() == b"own"


def test_bundled_entries_are_pinned_and_unique():
    entries = read_entries()
    assert len({entry.directory for entry in entries}) == len(entries)
    assert (
        {entry.role for entry in entries} == set(ROLES) == {"training", "tuning", "refinement", "calibration", "test"}
    )
    for entry in entries:
        assert re.fullmatch(r"[0-9a-f]{40}", entry.commit)
        assert re.fullmatch(r"[\w.-]+/[\w.-]+", entry.repository)
        re.compile(entry.pattern)


def test_calibration_has_enough_images_for_a_rate_of_one_in_ten_thousand():
    assert sum(entry.count for entry in read_entries() if entry.role == "calibration") >= 10_000
