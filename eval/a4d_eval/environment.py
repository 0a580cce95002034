"""The machine and the library versions, for benchmarks and bug reports."""

import platform
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

LIBRARY_PREFIXES = (
    "a4d", "numpy", "pillow", "simplejpeg", "cykooz", "onnxruntime", "openvino", "tensorrt", "cuda-bindings", "torch",
    "open_clip",
)  # fmt: skip


def get_machine_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return "; ".join([name, *_list_gpus()])


def list_library_versions() -> dict[str, str]:
    installed = {distribution.name or "": distribution.version for distribution in distributions()}
    libraries = {name: version for name, version in installed.items() if name.lower().startswith(LIBRARY_PREFIXES)}
    return {"python": platform.python_version()} | dict(sorted(libraries.items()))


def format_report(results: Sequence[str]) -> str:
    """Return a Markdown block to paste into an issue."""
    versions = ", ".join(f"{name} {version}" for name, version in list_library_versions().items())
    lines = [f"machine: {get_machine_name()}", f"system: {platform.platform()}", f"libraries: {versions}", *results]
    return "\n".join(["", "To report this result, paste the block into an issue:", "```", *lines, "```"])


def _list_gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        rows = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.splitlines()
        return ["{}, compute capability {}, driver {}".format(*row.rsplit(", ", 2)) for row in rows]
    return []
