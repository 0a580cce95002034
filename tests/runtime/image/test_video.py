import csv
import io

import av
import numpy as np
import pytest

import a4d
from support import add_binary_noise, parse_rows, run_cli


def write_video(path, frames, codec="ffv1", pixel_format="bgr0", **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 10, width=frames.shape[2], height=frames.shape[1], pix_fmt=pixel_format)
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in frames), None]:
            container.mux(stream.encode(frame))
    return path


@pytest.fixture(scope="module")
def frames(photos):
    return np.stack([*photos[:4], add_binary_noise(photos[4])])[:, :96, :128].copy()


def test_lossless_frames_score_as_arrays(fast, frames, tmp_path):
    scored = list(fast.score_video(write_video(tmp_path / "clip.mkv", frames), frame_step=2))
    assert [(frame.index, frame.timestamp) for frame in scored] == [(0, 0), (2, 0.2), (4, 0.4)]
    assert [frame.result.score for frame in scored] == pytest.approx(
        [fast.score(x).score for x in frames[::2]], abs=1e-4
    )


def test_command_prints_one_row_for_each_scored_frame(frames, small_photo_directory, tmp_path):
    video, photo = write_video(tmp_path / "clip.avi", frames), small_photo_directory / "000.png"
    process = run_cli("score", video, photo, "--frame-step", 4, "--format", "csv", "--fail-on-adversarial")
    rows = [(row["frame"], row["timestamp"], row["adversarial"]) for row in csv.DictReader(io.StringIO(process.stdout))]
    assert rows == [("0", "0.0", "false"), ("4", "0.4", "true"), ("", "", "false")] and process.returncode == 3


@pytest.mark.parametrize(
    ("name", "options"), [("clip.mkv", {}), ("clip.avi", {}), ("clip.mp4", {"movflags": "faststart"})]
)
def test_truncated_video_yields_its_frames_and_then_raises(fast, frames, tmp_path, name, options):
    video = write_video(tmp_path / name, np.tile(frames, (8, 1, 1, 1)), "mpeg4", "yuv420p", **options)
    assert len(list(fast.score_video(video, 10))) == 4
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    scored = []
    with pytest.raises(a4d.ImageError):
        scored.extend(fast.score_video(video, 10))
    assert 0 < len(scored) < 4


def test_playlist_does_not_open_the_file_that_it_names(frames, tmp_path):
    write_video(tmp_path / "secret.mkv", frames)
    (tmp_path / "concat.mp4").write_text("ffconcat version 1.0\nfile secret.mkv\n")
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsecret.mkv\n#EXT-X-ENDLIST\n")
    process = run_cli("score", "concat.mp4", "list.m3u8", "concat:secret.mkv", "--format", "jsonl", cwd=tmp_path)
    assert [row["status"] for row in parse_rows(process)] == ["error"] * 3
