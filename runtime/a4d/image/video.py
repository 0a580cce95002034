"""Decodes local video files with PyAV."""

import re
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from a4d.errors import ImageError, format_error, format_install_hint
from a4d.image.arrays import Pixels
from a4d.image.limits import Admission
from a4d.scan import IMAGE_SIGNATURES, read_header
from a4d.storage import StrPath

# FFmpeg demuxers, by signature. FFmpeg never probes the file, so it cannot select a playlist demuxer.
CONTAINERS = {
    "mov": re.compile(rb"....(ftyp|moov|mdat|wide)", re.DOTALL),  # also MP4
    "matroska": re.compile(rb"\x1a\x45\xdf\xa3"),  # also WebM
    "avi": re.compile(rb"RIFF....AVI ", re.DOTALL),
}
MAX_MISSING_SECONDS = 1.0  # between the last packet and the declared duration


@dataclass(frozen=True)
class VideoFrame:
    index: int
    timestamp: float | None  # in seconds
    pixels: Pixels


def find_container(path: StrPath) -> str | None:
    """Return the demuxer for a video file, or None for anything else."""
    header = read_header(Path(path))
    if IMAGE_SIGNATURES.match(header):  # AVIF and HEIC share MP4's signature
        return None
    return next((name for name, signature in CONTAINERS.items() if signature.match(header)), None)


def read_video_frames(path: StrPath, frame_step: int, admission: Admission) -> Generator[VideoFrame, None, None]:
    """Yield every `frame_step`-th frame, upright and in RGB. Any failure is an `ImageError`."""
    if (demuxer := find_container(path)) is None:
        raise ImageError("not a readable local video file (MP4, MOV, Matroska, WebM, AVI)")
    try:
        import av
    except ImportError:
        raise ImageError(f"it is a video, which needs PyAV; {format_install_hint('video')}") from None
    try:
        with (
            Path(path).open("rb") as file,
            av.open(file, "r", format=demuxer, io_open=_refuse_reference) as container,
        ):
            yield from _decode_stream(container, frame_step, admission)
    except (av.FFmpegError, OSError) as error:
        raise ImageError(f"cannot read it: {format_error(error)}") from error


def _decode_stream(container: Any, frame_step: int, admission: Admission) -> Generator[VideoFrame, None, None]:
    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if len(streams) != 1 or streams[0].codec_context is None:
        raise ImageError(f"it has {len(streams)} video streams; expected one, in a codec that FFmpeg decodes")
    (stream,) = streams
    admission.check_frames([(stream.codec_context.width, stream.codec_context.height)])
    stream.codec_context.options = {"max_pixels": str(admission.limits.max_pixels), "err_detect": "explode"}
    frame_count, last_second = 0, 0.0
    for packet in container.demux():
        if packet.pts is not None:
            last_second = max(last_second, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        if packet.is_corrupt:
            raise ImageError(f"the video is truncated or corrupt after {frame_count} frames")
        for frame in packet.decode():
            if frame_count % frame_step == 0:
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield VideoFrame(frame_count, frame.time, pixels)
            frame_count += 1
    if not frame_count or last_second < (container.duration or 0) / 1e6 - MAX_MISSING_SECONDS:
        raise ImageError(f"the video is truncated after {frame_count} frames")


def _refuse_reference(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise ImageError(f"the video refers to another file, {url!r}, which a4d does not open")
