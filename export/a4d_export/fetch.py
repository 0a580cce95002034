"""Downloads the images that sources.toml selects: `python -m a4d_export.fetch --data DIRECTORY`."""

import argparse
import io
import logging
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from PIL import Image

from a4d.errors import A4dError, logger
from a4d_export.partial_clone import Blob, PartialClone
from a4d_export.sources import ROLES, SOURCES_FILE, SourceEntry, list_files, read_entries

GITHUB_URL = "https://github.com"
MAX_FILE_BYTES = 4 << 20
BATCH_FILE_COUNT = 200


def fetch_sources(
    entries: Sequence[SourceEntry], data_directory: Path, base_url: str = GITHUB_URL, job_count: int = 4
) -> None:
    """Fetch every entry that `data_directory` lacks. Raise A4dError afterwards if any of them failed."""
    data_directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(job_count) as executor:
        futures = {entry: executor.submit(fetch_source, entry, data_directory, base_url) for entry in entries}
        failed_names = []
        try:
            for entry, future in futures.items():
                try:
                    future.result()
                except A4dError as error:
                    logger.error("%s: %s", entry.directory, error)
                    failed_names.append(entry.directory)
        finally:
            executor.shutdown(cancel_futures=True)
    if failed_names:
        raise A4dError(f"could not fetch {', '.join(failed_names)}; run the command again to retry only these sources")


def fetch_source(entry: SourceEntry, data_directory: Path, base_url: str) -> None:
    """Create the directory of `entry` atomically, unless it exists."""
    output_directory = data_directory / entry.directory
    if output_directory.exists():
        if (file_count := len(list_files(data_directory, entry))) != entry.count:
            raise A4dError(f"{output_directory} has {file_count} files, expected {entry.count}; delete it to refetch")
        return
    with TemporaryDirectory(prefix=".fetch-", dir=data_directory) as temporary:
        staging_directory = Path(temporary, "images")
        staging_directory.mkdir()
        clone = PartialClone(Path(temporary, "git"), f"{base_url.rstrip('/')}/{entry.repository}", entry.commit)
        candidates = select_candidates(entry, clone.fetch_tree())
        file_count = 0
        while file_count < entry.count:
            batch_size = min(entry.count - file_count, BATCH_FILE_COUNT)
            batch, candidates = candidates[:batch_size], candidates[batch_size:]
            if not batch:
                raise A4dError(f"{entry.repository} has {file_count} eligible files, expected count={entry.count}")
            for blob, content in zip(batch, clone.fetch_contents(batch), strict=True):
                if is_eligible(entry, content):
                    (staging_directory / format_file_name(blob)).write_bytes(content)
                    file_count += 1
        staging_directory.rename(output_directory)
    logger.info("%s: fetched %d files from %s", entry.directory, entry.count, entry.repository)


def select_candidates(entry: SourceEntry, blobs: Sequence[Blob]) -> list[Blob]:
    """Return the matching blobs with distinct contents, sorted by object ID, which is a reproducible shuffle."""
    matches = [blob for blob in blobs if re.fullmatch(entry.pattern, blob.path)][entry.start :: entry.step]
    excluded_prefixes = tuple(entry.exclude.split())
    distinct = {blob.object_id: blob for blob in matches if not blob.object_id.startswith(excluded_prefixes)}
    return [distinct[object_id] for object_id in sorted(distinct)]


def is_eligible(entry: SourceEntry, content: bytes) -> bool:
    """Return whether `content` is an image within the size limits. A Git LFS pointer is not an image."""
    if len(content) >= MAX_FILE_BYTES:
        return False
    try:
        with Image.open(io.BytesIO(content)) as image:
            return min(image.size) >= entry.min_side and image.width * image.height <= entry.max_megapixels * 1e6
    except (OSError, Image.DecompressionBombError):
        return False


def format_file_name(blob: Blob) -> str:
    """Return a name that is unique within a source and valid on every file system."""
    name = PurePosixPath(re.sub(r"[^\w./-]", "_", blob.path, flags=re.ASCII))
    return f"{name.stem.lstrip('.')[:80]}-{blob.object_id[:10]}{name.suffix}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m a4d_export.fetch", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the output directory")
    parser.add_argument("--role", choices=ROLES, help="fetch only this role's sources")
    parser.add_argument("--base-url", default=GITHUB_URL, help="the URL before OWNER/NAME (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=4, help="the number of parallel downloads (default: %(default)s)")
    parser.add_argument("--sources", type=Path, default=SOURCES_FILE, help="a file to read instead of sources.toml")
    options = parser.parse_args(arguments)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        entries = [entry for entry in read_entries(options.sources) if options.role in (None, entry.role)]
        fetch_sources(entries, options.data, options.base_url, options.jobs)
    except (A4dError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
