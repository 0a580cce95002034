"""File locations and atomic writes."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from a4d.errors import A4dError, format_error

StrPath = str | os.PathLike[str]


def get_cache_directory(name: str) -> Path:
    import platformdirs  # slow to import, and the cpu backend has no cache

    root = os.environ.get("A4D_CACHE") or platformdirs.user_cache_dir("a4d", appauthor=False)
    directory = Path(root, name)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_atomically(path: StrPath, *parts: bytes | memoryview) -> None:
    """Replace `path` atomically, so that a crash or a full disk leaves the previous file intact."""
    target = Path(path)
    partial = target.parent / f".a4d-{os.urandom(8).hex()}.partial"
    try:
        if target.exists() and not target.is_file():
            raise A4dError(f"{target}: cannot write it: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                with suppress(FileNotFoundError):  # a private file stays private
                    partial.chmod(target.stat().st_mode & 0o777)
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise A4dError(f"{target}: cannot write it: {format_error(error)}") from error


@contextmanager
def create_directory_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `path` on success. `path` must be new or an empty directory."""
    import shutil  # slow to import, and scoring does not need it

    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise A4dError(f"{path}: it exists and is not an empty directory; choose a new output directory")
    if target.is_mount() or target == Path.cwd():
        raise A4dError(f"{path}: cannot replace a mount point or the working directory; choose a directory inside it")
    partial = target.parent / f".a4d-{os.urandom(8).hex()}.partial"
    partial.mkdir(parents=True)
    try:
        with suppress(FileNotFoundError):  # a private directory stays private
            shutil.copymode(target, partial)
        yield partial
        with suppress(FileNotFoundError):  # Windows does not rename over an empty directory
            target.rmdir()
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def check_not_an_input(output: StrPath, inputs: Iterable[StrPath]) -> None:
    if Path(output).exists() and any(Path(path).exists() and Path(path).samefile(output) for path in inputs):
        raise A4dError(f"{output}: the output cannot replace one of the inputs; choose another name")


def derive_file_name(source: str, suffix: str) -> str:
    """Return a file name for an output of `source`: safe characters only, and a path hash that prevents collisions."""
    import hashlib  # slow to import, and scoring does not need it

    stem = re.sub(r"[^A-Za-z0-9_]+", "-", Path(source).stem).strip("-")[:60] or "image"
    return f"{stem}-{hashlib.sha256(os.fsencode(Path(source).absolute())).hexdigest()[:12]}{suffix}"


def read_text_lines(path: Path) -> list[str]:
    """Return the non-blank lines of a UTF-8 file, stripped of surrounding whitespace."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise A4dError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    return [line.strip() for line in text.splitlines() if line.strip()]
