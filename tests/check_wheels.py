"""Checks with pip's resolver that a4d installs without a compiler: `python tests/check_wheels.py [EXTRA...]`."""

import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
MANYLINUX = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
# Each platform's `sys_platform` marker and wheel tags. docs/backends.md lists the same platforms.
PLATFORMS = {
    "Linux x86-64": ("linux", [f"{prefix}_x86_64" for prefix in MANYLINUX]),
    "Linux aarch64": ("linux", [f"{prefix}_aarch64" for prefix in MANYLINUX]),
    "macOS arm64": ("darwin", ["macosx_14_0_arm64"]),
    "Windows x86-64": ("win32", ["win_amd64"]),
}


def expand_requirements(lines: list[str], sys_platform: str) -> Iterator[str]:
    """pip would evaluate markers for this machine, so they are evaluated here."""
    for requirement in map(Requirement, lines):
        if requirement.name == PROJECT["name"]:
            for extra in requirement.extras:
                yield from expand_requirements(PROJECT["optional-dependencies"][extra], sys_platform)
        elif not requirement.marker or requirement.marker.evaluate({"sys_platform": sys_platform}):
            requirement.marker = None
            yield str(requirement)


def main(extras: list[str]) -> int:
    lines, failure_count = [*PROJECT["dependencies"], f"{PROJECT['name']}[{','.join(extras)}]"], 0
    for name, (sys_platform, tags) in PLATFORMS.items():
        with tempfile.TemporaryDirectory() as target:
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--only-binary=:all:"]
            command += ["--target", target, "--python-version", PROJECT["requires-python"].removeprefix(">=")]
            command += [*(f"--platform={tag}" for tag in tags), *expand_requirements(lines, sys_platform)]
            status = subprocess.run(command).returncode
        print(f"{name}: {'FAILED' if status else 'every dependency has a wheel'}", flush=True)
        failure_count += bool(status)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
