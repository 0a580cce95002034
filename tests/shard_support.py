"""Builds and reads the shards of the data set tests."""

import io
import json
import tarfile
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from subprocess import CompletedProcess

from a4d.cli import main


def call_cli(*arguments):
    """Run the command in this process, which saves the start-up time of `run_cli`."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        status = main([str(argument) for argument in arguments])
    return CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def call_score(*arguments):
    return call_cli("score", *arguments, "--backend", "cpu", "--threads", 2)


def load_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_tar(path, members, mode="w", **options):
    """`members` maps names to bytes, or is a list of such pairs. A name may be a TarInfo."""
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def read_archive(path):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    with tarfile.open(path) as archive:
        return {info.name: archive.extractfile(info).read() for info in archive if info.isreg()}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def build_samples(images):
    """Return each image as `N.png`, after its caption `N.txt`."""
    pairs = [((f"{index}.txt", f"caption {index}".encode()), (f"{index}.png", png)) for index, png in enumerate(images)]
    return dict(member for pair in pairs for member in pair)
