"""Classifies a file or an archive member by its name and its first bytes."""

import re
from enum import StrEnum

from a4d.scan import IMAGE_SIGNATURES, IMAGE_SUFFIXES

HEADER_BYTES = 512


class Kind(StrEnum):
    IMAGE = "image"
    VIDEO = "video"
    TAR = "tar"
    ZIP = "zip"
    PARQUET = "parquet"
    UNSUPPORTED = "unsupported"  # a container that may hold images, and that a4d does not read
    OTHER = "other"  # holds no images, such as a caption


SHARD_KINDS = frozenset({Kind.TAR, Kind.ZIP, Kind.PARQUET})
COMPRESSION_SIGNATURES = {"gz": b"\x1f\x8b\x08", "bz2": b"BZh", "xz": b"\xfd7zXZ\0", "zst": b"\x28\xb5\x2f\xfd"}
APPLE_DOUBLE_SIGNATURE = b"\0\x05\x16\x07"  # macOS stores the attributes of `a.jpg` as `._a.jpg`
# These share a signature with archives or videos, or are often compressed, but hold text, tensors or audio.
NON_IMAGE_NAME = re.compile(
    r"\.(txt|jsonl?|ndjson|[ct]sv|xml|ya?ml|log|np[yz]|pth?|ckpt|xlsx|m4[ab]|mka|weba)(\.(gz|bz2|xz|zst))?$", re.I
)
_SUFFIXES = {
    Kind.VIDEO: "mp4 m4v mov mkv webm avi wmv flv mpg mpeg m2ts mts ogv 3gp mxf y4m",
    Kind.TAR: "tar tgz tbz tbz2 txz tzst cbt",
    Kind.ZIP: "zip cbz",
    Kind.PARQUET: "parquet",
    Kind.UNSUPPORTED: "7z rar cbr lz4 iso arrow feather lance avro orc tfrecord tfrecords rec mdb mds beton h5 hdf5",
}
KIND_BY_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
KIND_BY_SUFFIX |= dict.fromkeys(IMAGE_SUFFIXES, Kind.IMAGE)
TAR_SIGNATURE = re.compile(rb".{257}ustar[\0 ]", re.DOTALL)
CONTAINER_SIGNATURES = {
    Kind.TAR: re.compile(b"|".join(map(re.escape, COMPRESSION_SIGNATURES.values()))),
    Kind.ZIP: re.compile(rb"PK\x03\x04"),
    Kind.PARQUET: re.compile(rb"PAR1\x15"),
    Kind.VIDEO: re.compile(rb"\0...(ftyp|moov|mdat|wide|free|skip)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01", re.DOTALL),
    Kind.UNSUPPORTED: re.compile(rb"7z\xbc\xaf|Rar!\x1a|ARROW1|\x89HDF|\x04\x22\x4d\x18"),
}


def classify_name(name: str) -> Kind:
    suffix = name.rpartition(".")[2].lower() if "." in name else ""
    return KIND_BY_SUFFIX.get(suffix.partition("-")[0], Kind.OTHER)  # as in `train.tfrecord-00000-of-00016`


def classify_content(name: str, header: bytes) -> Kind:
    """A known signature in `header`, the first HEADER_BYTES bytes, takes precedence over the suffix of `name`."""
    if TAR_SIGNATURE.match(header):  # a tar starts with a member's name, which may resemble any other signature
        return Kind.IMAGE if classify_name(name) is Kind.IMAGE else Kind.TAR
    if IMAGE_SIGNATURES.match(header):
        return Kind.IMAGE
    if header.startswith(APPLE_DOUBLE_SIGNATURE) or NON_IMAGE_NAME.search(name):
        return Kind.OTHER
    matches = (kind for kind, signature in CONTAINER_SIGNATURES.items() if signature.match(header))
    return next(matches, None) or classify_name(name)
