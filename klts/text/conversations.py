"""Parses passages and conversation turns. Invalid input raises `TypeError`, which `Example` locates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from klts.text.values import PASSAGE_TEXT_KEYS, describe_type, to_text

_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "agent", "ai", "bot", "model"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
}


class Turn(NamedTuple):
    """One message. It is serialized into the random key as a list, so the field order is fixed."""

    role: str
    content: str


class Passage(NamedTuple):
    """One part of a source."""

    text: str
    title: str = ""
    id: Any = None

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.title, self.text]))


def parse_passage(passage: Any) -> Passage:
    """Parses a string, or an object with a text and an optional title and id."""
    if not isinstance(passage, Mapping):
        return Passage(to_text(passage))
    key = next((key for key in PASSAGE_TEXT_KEYS if key in passage), None)
    if key is None:
        raise TypeError(f"has a passage with none of the keys {', '.join(PASSAGE_TEXT_KEYS)}")
    return Passage(to_text(passage[key]), to_text(passage.get("title")), passage.get("id"))


def parse_turns(value: Any, *, ends_with_user: bool) -> list[Turn]:
    """Parses chat messages, `[question, answer]` pairs, or strings whose roles alternate back from the last one."""
    items = [value] if isinstance(value, str) and value else value or []
    if not isinstance(items, list):
        raise TypeError(f"must be a list of turns, not {describe_type(items)}")
    turns = []
    for number, item in enumerate(items, 1):
        try:
            if isinstance(item, Mapping):
                turns.append(_parse_message(item))
            elif isinstance(item, list):
                turns += _parse_pair(item)
            else:
                is_user = (len(items) - number) % 2 != ends_with_user
                turns.append(Turn("user" if is_user else "assistant", to_text(item)))
        except TypeError as error:
            role = f" (role {item.get('role')!r})" if isinstance(item, Mapping) else ""
            raise TypeError(f"is invalid at turn {number}{role}: it {error}") from error
    return turns


def _parse_message(message: Mapping[str, Any]) -> Turn:
    role, content = str(message.get("role")).lower(), message.get("content")
    if role in ("tool", "function") or (not content and (message.get("tool_calls") or message.get("function_call"))):
        raise TypeError("is a tool call or result; remove it, and put the tool's result in the source")
    if role not in _ROLES or content is None:
        raise TypeError("needs a content and one of the roles user, assistant and system")
    parts = map(parse_passage, content) if isinstance(content, list) else [to_text(content)]
    return Turn(_ROLES[role], "\n".join(map(str, parts)))


def _parse_pair(pair: list[Any]) -> list[Turn]:
    if len(pair) != 2:
        raise TypeError(f"must be a [question, answer] pair, not a list of {len(pair)}")
    first, second = map(to_text, pair)
    if first in _ROLES:  # LangChain's (role, content) tuple
        return [Turn(_ROLES[first], second)]
    return [Turn("user", first)] + [Turn("assistant", second)] * (pair[1] is not None)


def merge_into_alternating(turns: list[Turn]) -> list[Turn]:
    """Returns turns that alternate from a user turn, for chat templates that accept nothing else.

    A system turn, a leading assistant turn and a repeated user turn are merged into the next user turn.
    """
    merged: list[Turn] = []
    pending: list[str] = []
    for role, content in turns:
        if role == "user":
            earlier = [merged.pop().content] if merged and merged[-1].role == "user" else []
            merged.append(Turn(role, "\n\n".join([*earlier, *pending, content])))
            pending = []
        elif role == "system" or not merged:
            pending.append(content)
        else:
            earlier = [merged.pop().content] if merged[-1].role == role else []
            merged.append(Turn(role, "\n\n".join([*earlier, content])))
    return merged
