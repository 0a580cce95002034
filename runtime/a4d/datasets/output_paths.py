"""Maps the files of a scan to paths below an output directory."""

import os
from pathlib import Path, PurePath

from a4d.datasets.locations import get_file_path, resolve_path
from a4d.datasets.manifest import Manifest
from a4d.errors import A4dError
from a4d.scan import is_url


def list_relative_paths(manifest: Manifest) -> list[str]:
    """Return each file's POSIX path relative to the deepest directory that contains all of the scan's arguments."""
    named = {file.path for file in manifest.files if file.is_named}
    roots = []
    for argument in manifest.arguments:
        is_pattern = is_url(argument) and "*" in argument and argument not in named
        parts = _split_path(argument.partition("*")[0] + "*" if is_pattern else argument, manifest)
        roots.append(parts[:-1] if is_pattern or argument in named else parts)
    root_length = len(os.path.commonprefix(roots))
    sources: dict[str, str] = {}
    for file in manifest.files:
        parts = _split_path(file.path, manifest)[root_length:]
        if not parts or ".." in parts or any(PurePath(part).anchor for part in parts):
            raise A4dError(f"{file.path}: its name does not map to a file inside the output directory")
        if (other := sources.setdefault("/".join(parts), file.path)) != file.path:
            raise A4dError(f"{other} and {file.path} would have the same output file; scan only one of them")
    return list(sources)


def check_outside_inputs(output_directory: Path, manifest: Manifest) -> None:
    target = output_directory.resolve()
    for argument in manifest.arguments:
        if not is_url(argument) and target.is_relative_to(Path(manifest.working_directory, argument).resolve()):
            raise A4dError(f"{output_directory}: it is inside the input {argument}; choose a directory outside it")


def _split_path(path: str, manifest: Manifest) -> tuple[str, ...]:
    """A local path is normalized. An object's key is not, because `..` has no meaning in it."""
    absolute = resolve_path(path, manifest.working_directory)
    return PurePath(get_file_path(absolute) if is_url(path) else os.path.normpath(absolute)).parts[1:]
