"""Prints docs/api.md from the docstrings of the public API. `make api-docs` runs this."""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

PUBLIC_API = {
    "a4d": (
        *("Detector", "Limits", "Result", "BatchResult", "FrameResult", "A4dError", "ImageError", "DetectorFileError"),
        *("BackendError", "BackendUnavailableError", "OverloadedError", "sanitize"),
    ),
    "a4d.drift": ("measure_drift", "read_p_values"),
    "a4d.explain": ("explain",),
    "a4d.torch": ("Guard",),
    "a4d.art": ("A4dDetector",),
    "a4d.scan": ("find_images",),
    "a4d.image.sanitized_files": ("sanitize_files",),
    "a4d.guard": ("guard_request", "Policy", "Decision", "ImageDecision", "RequestError"),
    "a4d.datasets.inputs": ("list_files",),
    "a4d.datasets.images": ("read_images",),
    "a4d.datasets.scoring": ("score_files",),
    "a4d.datasets.gallery": ("write_gallery",),
    "a4d.datasets.filtering": ("filter_dataset",),
    "a4d.ray_scan": ("score_on_ray", "connect_to_cluster"),
    "a4d.server.app": ("create_app",),
    "a4d.server.runner": ("run_server",),
    "a4d_calibrate.calibration": ("calibrate",),
    "a4d_export.exporter": ("export",),
    "a4d_export.engine": ("compile_engine",),
    "a4d_export.triton": ("write_triton_repository",),
    "a4d_eval.verify": ("verify",),
    "a4d_eval.report": ("evaluate",),
}
PUBLIC_MEMBERS = {
    "Detector": (
        "score",
        "score_many",
        "score_batch",
        "score_video",
        "submit",
        "score_async",
        "score_with_pixels_async",
        "pixels",
        "close",
    ),
    "Result": ("score", "p_value", "adversarial", "to_dict"),
}


def iterate_entries() -> Iterator[tuple[str, Any]]:
    for module, names in PUBLIC_API.items():
        for name in names:
            yield f"{module}.{name}", (value := pkgutil.resolve_name(f"{module}:{name}"))
            for member in PUBLIC_MEMBERS.get(name, ()):
                yield f"{module}.{name}.{member}", getattr(value, member)


def list_parameters(value: Any) -> list[inspect.Parameter]:
    """Return no parameters for a property, or for a class that users do not construct."""
    function = vars(value).get("__init__") if inspect.isclass(value) and "Args:" in value.__doc__ else value
    if not inspect.isfunction(function):
        return []
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]


def format_entry(name: str, value: Any) -> str:
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in list_parameters(value)]
    signature = str(inspect.Signature(parameters)) if parameters or inspect.isfunction(value) else ""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(value) or "")
    text = re.sub(r"^(\w+):\n", r"**\1**\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE).replace("\n    ", "\n")
    prefix = "async " * inspect.iscoroutinefunction(value)
    usage = f"`{prefix}{name.rpartition('.')[2]}{signature}`\n\n" if signature else ""
    return f"## {name}\n\n{usage}{text}\n"


def format_page() -> str:
    heading = "# API reference\n\n`make api-docs` generates this page from the docstrings.\n"
    return "\n".join([heading, *(format_entry(*entry) for entry in iterate_entries())])


if __name__ == "__main__":
    print(format_page(), end="")
