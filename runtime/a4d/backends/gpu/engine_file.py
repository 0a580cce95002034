"""Reads or builds a TensorRT engine, which is tied to one detector file and one builder version."""

import hashlib
import importlib
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from a4d.backends.cache import load_entry, store_entry
from a4d.backends.gpu.tensorrt_builder import is_rtx, list_rtx_targets
from a4d.errors import BackendError, BackendUnavailableError, DetectorFileError, format_error, format_install_hint

# The tag is the network's name, so an engine remains a plain plan that other TensorRT programs can load.
TAG = re.compile(rb"a4d-engine/([0-9a-f]{64})/([\w.+-]+)/")


def import_tensorrt(prefer_rtx: bool = False) -> Any:
    """Import TensorRT or TensorRT-RTX. Only the latter builds for a GPU that is not in the machine."""
    for name in ("tensorrt_rtx", "tensorrt") if prefer_rtx else ("tensorrt", "tensorrt_rtx"):
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    raise BackendUnavailableError(f"TensorRT is not installed; {format_install_hint('tensorrt')}")


def compute_file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_builder_name(trt: Any) -> str:
    return f"{trt.__name__}-{trt.__version__}"


def build_engine_tag(detector: Path, trt: Any) -> str:
    return f"a4d-engine/{compute_file_hash(detector)}/{get_builder_name(trt)}/"


def read_engine(engine: Path, detector: Path) -> tuple[bytes, Any]:
    """Return the plan and the module that runs it. It must be built from `detector` by the installed version."""
    try:
        plan = engine.read_bytes()
    except OSError as error:
        raise DetectorFileError(f"{engine}: cannot read it: {format_error(error)}") from error
    if not (tag := TAG.search(plan)):
        raise DetectorFileError(f"{engine}: not an a4d engine; `a4d compile` makes one")
    source, builder = tag[1].decode(), tag[2].decode()
    if source != compute_file_hash(detector):
        raise DetectorFileError(f"{engine}: built from another file than {detector}; run `a4d compile` again")
    trt = import_tensorrt(prefer_rtx=builder.startswith("tensorrt_rtx"))
    if builder != get_builder_name(trt):
        raise DetectorFileError(f"{engine}: built by {builder}, not {get_builder_name(trt)}; run `a4d compile` again")
    return plan, trt


def get_cache_key(detector: Path, trt: Any, gpu: str) -> str:
    return f"{compute_file_hash(detector)[:32]}-{get_builder_name(trt)}-{gpu}.engine"


def load_or_build_engine(detector: Path, trt: Any, gpu: str, device: int) -> bytes:
    """Return the cached plan for the compute capability `gpu`, after building it if necessary."""
    if is_rtx(trt) and gpu not in list_rtx_targets(trt):
        raise BackendUnavailableError(f"TensorRT-RTX does not support this GPU ({gpu}); install the `tensorrt` package")
    if (plan := load_entry(key := get_cache_key(detector, trt, gpu))) is not None:
        return plan
    # Build in a subprocess: it needs gigabytes of memory, which a scoring process should not keep.
    with TemporaryDirectory() as directory:
        engine, target = Path(directory, "built.engine"), ["--gpu", gpu] if is_rtx(trt) else ["--device", str(device)]
        command = [sys.executable, "-P", "-m", "a4d", "compile", str(detector.resolve()), *target, "-o", str(engine)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise BackendError(f"cannot build an engine: {process.stderr.strip().rpartition(chr(10))[2]}")
        plan, _ = read_engine(engine, detector)
    store_entry(key, plan)
    return plan
