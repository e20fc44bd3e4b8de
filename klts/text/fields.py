"""The names of a record's fields, and adding fields to a record without losing any."""

from collections.abc import Container
from typing import Any

FIELDS = ("id", "source", "query", "history", "reference", "prompt", "prompt_without_source", "system", "messages")
# Other names that are read when the field itself is absent or empty.
ALIASES = {"query": "question", "system": "system_prompt"}


def normalize_field_name(name: Any) -> str:
    """Returns `name` in lower case, with underscores for spaces."""
    return "_".join(str(name).lower().split())


def rename_conflicting_fields(record: dict[str, Any], reserved_names: Container[str]) -> dict[str, Any]:
    """Renames each field that is in `reserved_names` to `original_NAME`."""

    def find_free_name(name: str) -> str:
        return find_free_name(f"original_{name}") if name in record else name

    return {find_free_name(name) if name in reserved_names else name: value for name, value in record.items()}


def merge_fields(record: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Returns `record` with `fields` appended. A field of the same name is kept as `original_NAME`."""
    return rename_conflicting_fields(record, fields) | fields
