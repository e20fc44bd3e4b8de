"""Converts the values of a record, from any reader or from Python, to JSON values and to text."""

import math
from collections.abc import Mapping
from typing import Any

# pandas' missing values, by type name, so that pandas is not imported.
_MISSING_TYPE_NAMES = ("NAType", "NaTType")


def to_json_value(value: Any, *, is_text: bool) -> Any:
    """Returns `value` with arrays as lists, bytes as UTF-8 text, and NaN, `pd.NA` and `pd.NaT` as None.

    A value of another type becomes `str(value)` unless `is_text`. Then it is returned unchanged, and `to_text`
    refuses it if the model would read it.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value).__name__ in _MISSING_TYPE_NAMES or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [to_json_value(item, is_text=is_text) for item in value]
    if isinstance(value, Mapping):
        return {key: to_json_value(item, is_text=is_text and key in TEXT_KEYS) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode("utf-8")
        except UnicodeDecodeError:
            pass
    return value if is_text else str(value)


PASSAGE_TEXT_KEYS = ("text", "contents", "content", "page_content")
TEXT_KEYS = (*PASSAGE_TEXT_KEYS, "title")  # the keys of a passage or a message that the model reads


def to_text(value: Any) -> str:
    """Returns the text of a JSON value: a string, a number, or "" for None. Raises `TypeError` for any other."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise TypeError(f"must be text, not {describe_type(value)}")
    return "" if value is None else str(value)


def describe_type(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    names |= {int: "a number", float: "a number", bytes: "bytes that are not UTF-8"}
    return names.get(type(value), type(value).__name__)
