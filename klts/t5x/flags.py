"""Imported by klts's gin files, so that `--gin.decoding_fn=kl_guided` parses without quotes.

Gin reads its files before its flags, so the patch applies before they are parsed. It affects one kind of line,
`decoding_fn = word`, which is otherwise always a syntax error.
"""

import re
import tokenize
from pathlib import Path
from typing import Any

import gin.config_parser
from gin.config import _FILE_READERS, register_file_reader

from klts.decoding.guides import find_guide

_BARE_WORD = re.compile(r"\s*decoding_fn\s*=\s*(?!None\b|True\b|False\b)([A-Za-z_][\w.-]*)\s*(#.*)?")
_parse_value = gin.config_parser.ConfigParser.parse_value


def _parse_value_or_guide(parser: Any) -> Any:
    token = parser._current_token
    match = _BARE_WORD.fullmatch(token.line.rstrip()) if token.type == tokenize.NAME else None
    if match is None:
        return _parse_value(parser)
    find_guide(match[1])  # lists the valid names if this is none of them
    parser._advance()
    return match[1]


def _get_checkout_path(name: str) -> Path:
    return Path(__file__).parents[2] / name.removeprefix("klts/")


def _is_in_checkout(name: str) -> bool:
    """Gin finds `klts/gin/*` in the package `klts.gin`, which a wheel has. A checkout has `gin/` beside `klts/`."""
    return name.startswith("klts/gin/") and _get_checkout_path(name).is_file()


gin.config_parser.ConfigParser.parse_value = _parse_value_or_guide
register_file_reader(lambda name: _get_checkout_path(name).open(), _is_in_checkout)
_FILE_READERS.insert(1, _FILE_READERS.pop())  # before gin's package reader, which raises in an editable install
