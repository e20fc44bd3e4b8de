"""Formats conversations with a model's chat template."""

import contextlib
import datetime
from typing import Any

import jinja2

from klts.errors import KltsError, get_first_line
from klts.text.conversations import Turn, merge_into_alternating
from klts.text.tokenizer import BREAK

# Today's date in a prompt would make runs unrepeatable. This is the date that Llama 3's template falls back on.
_DATE = datetime.datetime(2024, 7, 26)
_VARIABLES = {"enable_thinking": False, "date_string": _DATE.strftime("%d %b %Y")}
# Shadows transformers' function of this name. A macro, since transformers passes only data to a template.
_REPLACEMENTS = "".join(f".replace('%{code}', '{_DATE.strftime(f'%{code}')}')" for code in "aAbBdHIjmMpSyYFT")
_STRFTIME_MACRO = "{% macro strftime_now(format) %}{{ format.replace('%-', '%')" + _REPLACEMENTS + " }}{% endmacro %}"


class ChatFormat:
    """The chat template of `tokenizer`, a tokenizer of transformers, with thinking off and a fixed date."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def format_prompt(self, turns: list[Turn]) -> str:
        """Returns the text up to where the assistant's answer starts. The last of `turns` is the user's."""
        text = None
        with contextlib.suppress(KltsError):
            text = self._render(turns, add_generation_prompt=True)
        # Some templates refuse any turns that do not alternate, and some drop system turns.
        if text is None or any(role == "system" and content not in text for role, content in turns):
            text = self._render(merge_into_alternating(turns), add_generation_prompt=True)
        # Guidance is for the answer, so a reasoning block that the template always opens is closed.
        return text + "\n</think>\n\n" if text.rstrip().endswith("<think>") else text

    def format_end_of_turn(self) -> str:
        """Returns what the template writes after the assistant's answer."""
        exchange = [Turn("user", "?"), Turn("assistant", BREAK)]
        return self._render(exchange, add_generation_prompt=False).rpartition(BREAK)[2]

    def _render(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        messages = [turn._asdict() for turn in turns]
        template = self._tokenizer.get_chat_template()
        template = _STRFTIME_MACRO * ("strftime_now" in template) + template
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **_VARIABLES,
            )
        except jinja2.TemplateError as error:
            raise KltsError(f"the model's chat template refuses it: {get_first_line(error)}") from error
