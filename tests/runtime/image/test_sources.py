import base64
import io
import tarfile

import pytest

import a4d
from support import encode_image


def test_data_urls_and_dataset_cells_score_as_their_files(fast, small_photo_directory):
    content = (path := small_photo_directory / "000.png").read_bytes()
    sources = [
        f"data:image/png;base64,{base64.b64encode(content).decode()}",
        {"bytes": content, "path": "another.png"},
        {"bytes": None, "path": str(path)},
    ]
    expected = [fast.score(path)] * len(sources)
    assert list(map(fast.score, sources)) == list(fast.score_many(sources)) == expected
    assert [fast.submit(source).result(30) for source in sources] == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("data:image/png;base64,@@", "base64 is malformed"),
        ("data:text/plain,text", "does not hold base64"),
        ({"bytes": None, "path": None}, "neither 'bytes' nor 'path'"),
        ({"bytes": b"", "path": "photo.png"}, "not an image"),
        ({"image": b""}, "cannot score a dict"),
    ],
)
def test_malformed_source_names_its_cause(fast, source, cause):
    with pytest.raises(a4d.ImageError, match=cause):
        fast.score(source)


def test_score_many_refuses_one_dataset_cell(fast):
    with pytest.raises(a4d.ImageError, match="pass a single one to score"):
        fast.score_many({"bytes": b"", "path": None})


def test_members_of_a_streamed_tar_are_scored(fast, photos):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for content in map(encode_image, photos[:3]):
            (member := tarfile.TarInfo("photo.png")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue()), mode="r|") as archive:
        assert list(fast.score_many(map(archive.extractfile, archive))) == list(fast.score_many(photos[:3]))
