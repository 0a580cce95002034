"""Decodes local video files with PyAV."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from a4d.errors import ImageError, format_error, format_install_hint, translate_memory_error
from a4d.image.arrays import Pixels
from a4d.image.limits import Admission
from a4d.image.video_containers import CONTAINERS, Structure
from a4d.scan import IMAGE_SIGNATURES, read_header
from a4d.storage import StrPath

# FFmpeg's own VP8 and VP9 decoders ignore the alpha channel, which WebM stores beside each frame.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# A streamed file that is cut between two fragments is well formed. Only its declared duration, if any, shows the loss.
MAX_DURATION_ERROR_SECONDS = 1.0


@dataclass(frozen=True)
class VideoFrame:
    index: int
    timestamp: float | None  # in seconds
    pixels: Pixels | Image.Image  # an RGBA image if the frame has an alpha channel


def find_container(path: StrPath) -> str | None:
    """Return the demuxer for a video file, or None for anything else."""
    header = read_header(Path(path))
    if IMAGE_SIGNATURES.match(header):  # AVIF and HEIC share MP4's signature
        return None
    return next((name for name, container in CONTAINERS.items() if container.signature.match(header)), None)


def read_video_frames(path: StrPath, frame_step: int, admission: Admission) -> Generator[VideoFrame, None, None]:
    """Yield every `frame_step`-th frame, upright. Any failure is an `ImageError`."""
    if (demuxer := find_container(path)) is None:
        raise ImageError("not a readable local video file (MP4, MOV, Matroska, WebM, AVI)")
    try:
        import av
    except ImportError:
        raise ImageError(f"it is a video, which needs PyAV; {format_install_hint('video')}") from None
    # With no decoder allowed, opening the file cannot decode a frame before the limits apply.
    options = {"codec_whitelist": "none"}
    try:
        with translate_memory_error(), Path(path).open("rb") as file:
            structure = CONTAINERS[demuxer].read_structure(file)
            file.seek(0)
            with av.open(file, "r", demuxer, container_options=options, io_open=_refuse_reference) as container:
                for index, frame in enumerate(_decode_frames(container, structure, admission)):
                    if index % frame_step == 0:
                        yield VideoFrame(index, frame.time, _convert_frame(frame))
    except (av.FFmpegError, OSError, ValueError) as error:
        raise ImageError(f"cannot read it: {format_error(error)}") from error


def _decode_frames(container: Any, structure: Structure, admission: Admission) -> Iterator[Any]:
    """Yield every frame up to the first that is lost or damaged, so that no frame gets another's index."""
    import av

    streams = [stream for stream in container.streams.video if not stream.disposition & stream.disposition.attached_pic]
    if len(streams) != 1 or streams[0].codec_context is None:
        raise ImageError(f"it has {len(streams)} video streams; expected one, in a codec that FFmpeg decodes")
    decoder, frame_count, first_pts = _create_decoder(streams[0], admission), 0, None
    try:
        for packet in _read_packets(container, streams[0], structure):
            try:
                frames = decoder.decode(packet)
            except av.InvalidDataError:
                # After a cut in an open group of pictures, the leading frames refer to frames before the cut.
                if not frame_count and first_pts is not None and (packet.pts is None or packet.pts < first_pts):
                    continue
                raise
            first_pts = packet.pts if first_pts is None else first_pts
            for frame in frames:
                admission.check_frames([(frame.width, frame.height)])
                if frame.is_corrupt:
                    raise EOFError
                yield frame
                frame_count += 1
        if not frame_count:
            raise EOFError
    except (av.InvalidDataError, EOFError):
        raise ImageError(f"the video is truncated or corrupt after {frame_count} frames") from None


def _create_decoder(stream: Any, admission: Admission) -> Any:
    import av

    decoder = stream.codec_context
    if decoder.width and decoder.height:  # otherwise only the frames state their size
        admission.check_frames([(decoder.width, decoder.height)])
    if decoder.name in ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
        decoder = av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
    decoder.options = {
        "max_pixels": str(admission.limits.max_pixels),
        "err_detect": "crccheck+explode",
        # Otherwise the H.264 decoder guesses how far frames are reordered, and drops one when it guessed too low.
        "strict": "strict" if decoder.name == "h264" else "normal",
    }
    return decoder


def _read_packets(container: Any, stream: Any, structure: Structure) -> Iterator[Any]:
    """Yield the packets of `stream`, and last the empty one that flushes a decoder. Raise EOFError at a loss."""
    missing_offsets: list[int] | None = None  # of the track's remaining Matroska blocks, in reverse order
    packet_count, last_second, damage_offset = 0, 0.0, structure.damage_offset
    for packet in container.demux():
        if packet.pts is not None:
            last_second = max(last_second, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not stream:
            continue
        if not packet.size:
            flush_packet = packet
            continue
        if (offset := packet.pos) is not None:
            if missing_offsets is None:
                missing_offsets = next(
                    (track[::-1] for track in structure.block_offsets.values() if offset in track), []
                )
            if (damage_offset is not None and offset >= damage_offset) or (
                missing_offsets and missing_offsets[-1] < offset
            ):
                raise EOFError
            if missing_offsets and missing_offsets[-1] == offset:
                missing_offsets.pop()
        if packet.is_corrupt:
            raise EOFError
        packet_count += 1
        yield packet
    is_short = last_second < (container.duration or 0) / 1e6 - MAX_DURATION_ERROR_SECONDS
    indexed_count = sum(entry.size > 0 for entry in stream.index_entries) if "mov" in container.format.name else 0
    if damage_offset is not None or missing_offsets or packet_count < indexed_count or is_short:
        raise EOFError
    yield flush_packet


def _convert_frame(frame: Any) -> Pixels | Image.Image:
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # It maps (x, y) to (a * x + c * y, b * x + d * y). The nearest quarter turn or mirror image is applied.
        a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()
        if abs(b) + abs(c) > abs(a) + abs(d):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return Image.fromarray(pixels) if has_alpha else pixels


def _refuse_reference(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise ImageError(f"the video refers to another file, {url!r}, which a4d does not open")
