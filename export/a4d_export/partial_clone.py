"""A shallow, blobless clone of one commit, from which single files are downloaded by object ID."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from a4d.errors import A4dError, format_error


@dataclass(frozen=True)
class Blob:
    path: str
    object_id: str


@dataclass(frozen=True)
class PartialClone:
    git_directory: Path
    url: str
    commit: str

    def fetch_tree(self) -> list[Blob]:
        """Download the commit without file contents, and return its regular files in the order of their paths."""
        self._run_git("init", "--bare")
        self._run_git("remote", "add", "--", "origin", self.url)
        self._run_git("fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", self.commit)
        blobs = []
        for record in self._run_git("ls-tree", "-rz", self.commit).decode("utf-8", "replace").split("\0")[:-1]:
            attributes, path = record.split("\t", 1)
            mode, _, object_id = attributes.split()
            if mode.startswith("100"):
                blobs.append(Blob(path, object_id))
        return blobs

    def fetch_contents(self, blobs: Sequence[Blob]) -> list[bytes]:
        """Download `blobs` in one request, and return their contents."""
        object_ids = "".join(f"{blob.object_id}\n" for blob in blobs).encode()
        # Without negotiation, because the server assumes that a client with the commit also has its blobs.
        fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", "--quiet", "--no-auto-gc", "--filter=blob:none")
        self._run_git(*fetch, "--stdin", "origin", stdin=object_ids)
        output = self._run_git("cat-file", "--batch=%(objectsize)", stdin=object_ids)
        contents, offset = [], 0
        for _ in blobs:
            start = output.index(b"\n", offset) + 1
            end = start + int(output[offset:start])
            contents.append(output[start:end])
            offset = end + 1
        return contents

    def _run_git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", f"--git-dir={self.git_directory}", *arguments]
        # GitHub asks for a password if a repository has been deleted.
        environment = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
        try:
            return subprocess.run(command, input=stdin, capture_output=True, check=True, env=environment).stdout
        except OSError as error:
            raise A4dError(f"cannot run git: {format_error(error)}") from error
        except subprocess.CalledProcessError as error:
            message = " ".join(error.stderr.decode("utf-8", "replace").split())
            raise A4dError(f"cannot fetch commit {self.commit} from {self.url}: {message}") from error
