import io
import os
from dataclasses import asdict

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

import a4d
from support import add_binary_noise, encode_image, load_sample_photo


class ForeignArray:
    """Another library's array, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("size", [(224, 224), (301, 190)])
def test_every_input_type_gives_the_same_result(fast, size, tmp_path):
    pixels = load_sample_photo("coffee", size)
    (path := tmp_path / "photo.png").write_bytes(encode_image(pixels))
    expected, bgr, tensor = fast.score(path), pixels[..., ::-1].copy(), torch.from_numpy(pixels)
    with path.open("rb") as file:
        sources = [file, file, bgr[..., ::-1], tensor, tensor.permute(2, 0, 1).contiguous(), ForeignArray(pixels)]
        assert [fast.score(source) for source in sources] == [expected] * len(sources)
        assert file.tell() == 0
    assert fast.score(bgr, channel_order="bgr") == expected != fast.score(bgr)
    assert list(fast.score_many([torch.from_numpy(bgr), path], channel_order="BGR")) == [expected] * 2


def test_unseekable_and_text_streams(fast, photos):
    read_end, write_end = os.pipe()
    os.write(write_end, content := encode_image(photos[0][:60, :60]))
    os.close(write_end)
    with os.fdopen(read_end, "rb", buffering=0) as pipe:
        assert fast.score(pipe) == fast.score(content)
    with pytest.raises(a4d.ImageError, match="text mode"):
        fast.score(io.StringIO("x"))


def test_unknown_channel_order_is_an_error(fast, photos):
    with pytest.raises(ValueError, match="rgb, bgr"):
        fast.score(photos[0], channel_order="yuv")


def test_score_batch_takes_floats_and_both_layouts(fast, photos):
    pixels = np.stack([photos[0], add_binary_noise(photos[1])])
    expected = [result.score for result in fast.score_many(pixels)]
    planes = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    for batch in (pixels, planes, planes.numpy(), (planes / 255).requires_grad_(), (planes / 255).half(), pixels / 255):
        result = fast.score_batch(batch)
        assert result.score.tolist() == pytest.approx(expected, abs=1e-4)
        assert result.adversarial.tolist() == [False, True] and list(asdict(result)) == [
            "score",
            "p_value",
            "adversarial",
        ]
    assert fast.score_batch(planes[:, :1]).score == pytest.approx(fast.score_batch(planes[:, [0, 0, 0]]).score)
    assert fast.score_batch(planes[:0]).adversarial.shape == (0,)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (torch.linspace(-2, 2, 3 * 64).view(1, 3, 8, 8), "normalized"),
        (np.full((1, 3, 8, 8), 200.0), "by 255"),
        (np.full((1, 3, 8, 8), np.nan), "nan"),
        (np.zeros((1, 3, 8, 8), np.int32), "int32"),
        (np.zeros((1, 3, 8, 3), np.uint8), "exactly one"),
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        ([torch.zeros(1, 3, 8, 8), torch.zeros(1)], "without the labels"),
    ],
)
def test_invalid_batch_error_names_the_cause(fast, batch, cause):
    with pytest.raises(a4d.ImageError, match=cause):
        fast.score_batch(batch)


def test_heic_is_decoded_upright_without_registering_a_plugin(fast, photos, monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio, which other tests import, registers it
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    exif = Image.Exif()
    exif[274] = 6
    stored = Image.fromarray(photos[0][:160]).transpose(Image.Transpose.ROTATE_90)
    pillow_heif.from_bytes("RGB", stored.size, stored.tobytes()).save(
        buffer := io.BytesIO(), quality=95, exif=exif.tobytes()
    )
    assert np.abs(fast.pixels(buffer.getvalue()).astype(int) - fast.pixels(photos[0][:160])).mean() < 4
    assert Image.OPEN.get("HEIF") is None
    with pytest.raises(a4d.ImageError):
        fast.score(buffer.getvalue()[:-2000])
