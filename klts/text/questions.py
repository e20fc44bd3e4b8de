"""Detects a question in a field that klts does not read, so that its source is not summarized by mistake."""

import re

from klts.text.examples import Example
from klts.text.fields import normalize_field_name

_QUESTION_NAME = re.compile(
    r"(user_?)?(q|inputs?|prompts?|instructions?|messages?|utterances?|requests?)|conversations?|dialog(ue)?s?|turns"
    r"|chat(_history)?|.*(questions?|query|queries)(_?text)?"
)
# Text that may end in a question mark without being the user's question.
_OTHER_TEXT_NAME = re.compile(r".*(title|headline|summary|highlights|description|abstract|response|answer|url|link).*")
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")


def refuse_unread_question(example: Example) -> None:
    """Raises if a passthrough field of `example`, which has no query, seems to hold one."""
    for name, value in example.extra.items():
        normalized, text = normalize_field_name(name), value.strip() if isinstance(value, str) else ""
        has_question_name = _QUESTION_NAME.fullmatch(normalized) and (
            text or (value and isinstance(value, list | dict))
        )
        if has_question_name or (text.endswith(_QUESTION_MARKS) and not _OTHER_TEXT_NAME.fullmatch(normalized)):
            field = "messages" if isinstance(value, list) else "query"
            advice = f"read it with --field {field}={name}, or summarize the source with --template summary"
            raise example.make_error(name, f"seems to hold a question, but the record has no query; {advice}")
