"""Makes a user's text safe to display."""

import re

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Escapes terminal control characters and bidirectional overrides."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))
