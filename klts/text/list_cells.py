"""Parses a table cell that holds a list, as JSON, Python or NumPy writes it."""

import ast
import contextlib
import io
import json
import re
import tokenize
from typing import Any

LIST_START = re.compile(r"\s*\[[\s\[]*[\]\"'{]")
# The repr of objects, which only a program writes. Read as text, it would put code into the prompt.
OBJECT_LIST = re.compile(r"\s*\[\s*(\{\s*['\"]|array\(|np\.\w+\(|Document\().*[})]\s*\]\s*", re.DOTALL)


def parse_list_cell(cell: str) -> list[Any] | None:
    """Returns the items of a cell that is one list of texts or objects, and None for any other cell."""
    for parse in (json.loads, _parse_python_list) if LIST_START.match(cell) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
            if isinstance(items := parse(cell.strip()), list):
                return items
    return None


def _parse_python_list(text: str) -> Any:
    """NumPy writes no commas, and Python would concatenate adjacent strings, so the commas are inserted first."""
    parts, follows_value = [], False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            raise ValueError("a list has no comments")
        if token.string.strip():
            is_atom = token.type in (tokenize.STRING, tokenize.NUMBER, tokenize.NAME) or token.string == "..."
            parts += [","] * (follows_value and (is_atom or token.string in "[{(")) + [token.string]
            follows_value = is_atom or token.string in "]})"
    return ast.literal_eval(" ".join(parts))
