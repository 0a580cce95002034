import csv
import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

import a4d
from a4d.image.limits import DEFAULT_ADMISSION, Admission
from a4d.image.video import read_video_frames
from support import add_binary_noise, hide_noise_in_alpha, parse_rows, run_cli

FRAGMENTED = {"movflags": "empty_moov", "frag_duration": "200000"}
CONTAINERS = [
    ("clip.mkv", "mpeg4", {"cluster_time_limit": "200"}),
    ("live.mkv", "mpeg4", {"live": "1"}),
    ("clip.webm", "libvpx", {}),
    ("clip.avi", "mpeg4", {}),
    ("clip.mp4", "libx264", {"movflags": "faststart"}),
    ("fragmented.mp4", "mpeg4", FRAGMENTED),
]


def read_frames(path, admission=DEFAULT_ADMISSION):
    return [np.asarray(frame.pixels) for frame in read_video_frames(path, 1, admission)]


def list_packets(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def write_video(path, frames, codec="ffv1", pixel_format="bgr0", **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 10, width=frames.shape[2], height=frames.shape[1], pix_fmt=pixel_format)
        for frame in [
            *(av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.shape[2] == 3 else "rgba") for pixels in frames),
            None,
        ]:
            container.mux(stream.encode(frame))
    return path


@pytest.fixture(scope="module")
def frames(photos):
    return np.stack([*photos[:4], add_binary_noise(photos[0])])[:, :96, :128].copy()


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


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS)
def test_damage_raises_after_the_intact_frames(frames, tmp_path, name, codec, options):
    video = write_video(tmp_path / name, np.tile(frames, (2, 1, 1, 1)), codec, "yuv420p", **options)
    content, expected, packets = video.read_bytes(), read_frames(video), list_packets(video)
    assert len(expected) == 10
    damaged = [content[: offset + size // 2] for offset, size in packets[4:]]
    for offset, _ in packets[4:]:
        damaged += [content[: offset - 2], content[: offset - 40] + bytes(50) + content[offset + 10 :]]
    for variant in damaged:
        video.write_bytes(variant)
        decoded = []
        with pytest.raises(a4d.ImageError, match="truncated or corrupt"):
            decoded.extend(frame.pixels for frame in read_video_frames(video, 1, DEFAULT_ADMISSION))
        # The zeros also overwrite the end of the frame before.
        assert decoded and all(map(np.array_equal, decoded[:-1], expected))


@pytest.mark.parametrize(("name", "codec", "options"), CONTAINERS)
def test_video_with_a_longer_audio_track_is_read(frames, tmp_path, name, codec, options):
    with av.open(path := tmp_path / name, "w", options=options) as container:
        video = container.add_stream(codec, 10, width=128, height=96, pix_fmt="yuv420p")
        audio = container.add_stream({"libvpx": "libopus"}.get(codec, "aac"), 48000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 96000), np.float32), "flt", "mono")
        sound.sample_rate, sound.pts = 48000, 0
        packets = [p for pixels in frames for p in video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24"))]
        container.mux([*packets, *video.encode(), *audio.encode(sound), *audio.encode()])
    assert len(read_frames(path)) == len(frames)


def test_matroska_block_that_ffmpeg_skips_is_reported(frames, tmp_path):
    video = write_video(tmp_path / "clip.mkv", frames)
    content = bytearray(video.read_bytes())
    content[list_packets(video)[2][0]] = 0x89  # a track that does not exist
    video.write_bytes(content)
    with pytest.raises(a4d.ImageError, match="after 2 frames"):
        read_frames(video)


@pytest.mark.parametrize("name", ["clip.mkv", "clip.avi", "clip.mov"])
def test_padding_after_the_container_is_ignored(frames, tmp_path, name):
    video = write_video(tmp_path / name, frames, "mpeg4", "yuv420p")
    video.write_bytes(video.read_bytes() + bytes(100))
    assert len(read_frames(video)) == len(frames)


@pytest.mark.parametrize(("name", "codec", "pixel_format"), [("a.mov", "png", "rgba"), ("a.mkv", "ffv1", "bgra")])
def test_alpha_is_scored_as_in_a_still_image(fast, photos, tmp_path, name, codec, pixel_format):
    image = hide_noise_in_alpha(photos[0])
    (frame,) = fast.score_video(write_video(tmp_path / name, np.asarray(image)[None], codec, pixel_format))
    assert frame.result == fast.score(image) != fast.score(photos[0])


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_webm_alpha_is_decoded(frames, tmp_path, codec):
    alpha = np.tile(np.repeat(np.uint8([0, 255]), 64), (96, 1))
    with av.open(path := tmp_path / "clip.webm", "w") as container:
        stream = container.add_stream(codec, 10, {"auto-alt-ref": "0"}, width=128, height=96, pix_fmt="yuva420p")
        container.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(np.dstack([frames[0], alpha]), "rgba")), *stream.encode()]
        )
    (frame,) = read_video_frames(path, 1, DEFAULT_ADMISSION)
    assert frame.timestamp == 0 and np.abs(np.asarray(frame.pixels)[..., 3] - alpha.astype(int)).mean() < 5


@pytest.mark.parametrize(
    ("matrix", "transpose"),
    [
        ((0, 0, 0, 0), None),
        ((-1, 0, 0, 1), "FLIP_LEFT_RIGHT"),
        ((1, 0, 0, -1), "FLIP_TOP_BOTTOM"),
        ((-1, 0, 0, -1), "ROTATE_180"),
        ((0, 1, -1, 0), "ROTATE_270"),
        ((0, -1, 1, 0), "ROTATE_90"),
        ((0, 1, 1, 0), "TRANSPOSE"),
        ((0, -1, -1, 0), "TRANSVERSE"),
    ],
)
def test_display_matrix_is_applied(frames, tmp_path, matrix, transpose):
    video, (a, b, c, d) = write_video(tmp_path / "clip.mov", frames[:1], "png", "rgb24"), matrix
    content, expected = bytearray(video.read_bytes()), Image.fromarray(frames[0])
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, *(value << 16 for value in (a, b, 0, c, d)))
    video.write_bytes(content)
    assert np.array_equal(
        read_frames(video)[0], expected.transpose(Image.Transpose[transpose]) if transpose else expected
    )


@pytest.mark.parametrize("atom", [b"skip", b"free"])
def test_mov_may_start_with_padding(frames, tmp_path, atom):
    video = write_video(tmp_path / "clip.mov", frames, "png", "rgb24")
    video.write_bytes(video.read_bytes().replace(b"ftyp", atom, 1))
    assert np.array_equal(read_frames(video), frames)


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv"])
def test_cut_in_an_open_group_of_pictures_is_read(photos, tmp_path, name):
    options = {"x264-params": "open-gop=1:keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
    with av.open(path := tmp_path / name, "w") as container:
        stream = container.add_stream("libx264", 10, options, width=128, height=96, pix_fmt="yuv420p")
        frames = [
            av.VideoFrame.from_ndarray(photos[0, shift : shift + 96, :128].copy(), "rgb24") for shift in range(24)
        ]
        packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        packets = packets[[index for index, packet in enumerate(packets) if packet.is_keyframe][1] :]
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 12, packet.dts - 12
        container.mux(packets)
    assert len(packets) > len(read_frames(path)) == 12


def test_oversized_frame_is_refused_without_being_decoded(tmp_path):
    video = write_video(tmp_path / "large.mov", np.zeros((1, 2000, 2000, 3), np.uint8), "png", "rgb24")
    av.logging.set_level(av.logging.DEBUG)
    try:
        with av.logging.Capture() as logs, pytest.raises(a4d.ImageError, match="2000x2000 exceeds the limit"):
            read_frames(video, Admission(a4d.Limits(max_pixels=10**6)))
    finally:
        av.logging.set_level(None)
    decoder_messages = [message for _, name, message in logs if name == "png"]
    assert decoder_messages and all("not on whitelist" in message for message in decoder_messages)


def test_public_videos_get_their_verdicts(fast, data):
    directory = data / "hard" / "video"
    for name, count in {"open-gop-cut.mp4": 40, "starts-with-skip-atom.mov": 5, "zero-display-matrix.mov": 5}.items():
        assert len(read_frames(directory / name)) == count
    for name in ("zeroed-block.webm", "truncated-one-second.mkv"):
        with pytest.raises(a4d.ImageError, match="truncated or corrupt"):
            list(fast.score_video(directory / name, 1000))
    assert all(frame.result.adversarial for frame in fast.score_video(directory / "attack-in-alpha.mov"))


def test_playlist_does_not_open_the_file_that_it_names(frames, tmp_path):
    write_video(tmp_path / "secret.mkv", frames)
    (tmp_path / "concat.mp4").write_text("ffconcat version 1.0\nfile secret.mkv\n")
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsecret.mkv\n#EXT-X-ENDLIST\n")
    process = run_cli("score", "concat.mp4", "list.m3u8", "concat:secret.mkv", "--format", "jsonl", cwd=tmp_path)
    assert [row["status"] for row in parse_rows(process)] == ["error"] * 3
