"""Report JSON. A key is its field's name, unless the field declares another with `map_to_key`."""

from dataclasses import field, fields, is_dataclass
from typing import Any

NOT_STORED = {"key": None}  # the metadata of a field that only the HTML page shows


def map_to_key(key: str) -> Any:
    return field(metadata={"key": key})


def to_stored_form(value: Any) -> Any:
    """Convert a dataclass to a dictionary under its stored keys. It serves as the `default` of `json.dumps`."""
    if not is_dataclass(value):
        raise TypeError(f"cannot serialize a {type(value).__name__}")
    keys = {declared.name: declared.metadata.get("key", declared.name) for declared in fields(value)}
    return {key: getattr(value, name) for name, key in keys.items() if key is not None}
