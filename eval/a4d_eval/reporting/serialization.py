"""Report JSON. Its keys are declared with `map_to_key`, so they do not follow the names in the code."""

from dataclasses import fields, is_dataclass
from typing import Any


def to_stored_form(value: Any) -> Any:
    """Convert a dataclass to a dictionary under its stored keys. It serves as the `default` of `json.dumps`."""
    if not is_dataclass(value):
        raise TypeError(f"cannot serialize a {type(value).__name__}")
    return {declared.metadata["key"]: getattr(value, declared.name) for declared in fields(value)}
