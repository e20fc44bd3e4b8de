"""Prompt templates. Each is rendered twice, the second time with `source` and `passages` empty."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any, Literal

import jinja2
import jinja2.meta
import jinja2.sandbox

from klts.errors import KltsError, get_first_line, make_unknown_name_error
from klts.text.conversations import Turn
from klts.text.examples import Example

# instruction: an encoder-decoder. chat: the user's last turn, for a model with a chat template.
# completion: text for a base language model to continue.
Style = Literal["instruction", "chat", "completion"]

_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
VARIABLES = ("source", "passages", "query", "history", "has_instructions")  # any other is a field of the record
# Words with which a query asks for a length or a format. A false match only omits the request for brevity.
_FORMAT_WORD = re.compile(
    r"\b(paragraphs?|sentences?|words?|bullets?|list|detail(s|ed)?|steps?|essay|table|json)\b", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Template:
    """Jinja text for each style of model."""

    name: str
    instruction: str
    chat: str
    completion: str
    sigma: float = 1.0  # when the user gives none; docs/guides.md says how the built-in templates' were chosen
    completion_stops: tuple[str, ...] = ()
    decoder_only_sigma: float | None = None  # in place of `sigma`, for the chat and completion styles

    def render(self, style: Style, source: str, query: str, history: list[Turn], others: dict[str, Any]) -> str:
        """`others` are `passages` and the record's fields."""
        variables = others | {"source": source, "query": query, "history": history}
        try:
            return _compile(getattr(self, style)).render(variables, has_instructions=has_instructions(query, history))
        except Exception as error:  # a template is a small program, and can fail like one
            for name in self.get_variables(style) - {*variables, *VARIABLES}:
                if isinstance(error, jinja2.UndefinedError) and repr(name) in str(error):
                    error = make_unknown_name_error("variable", name, [*VARIABLES, "or a field of the record"])
            raise KltsError(f"template {self.name}: {get_first_line(error)}") from error

    def get_variables(self, style: Style) -> frozenset[str]:
        return _find_variables(getattr(self, style))

    def uses_variable(self, style: Style, variable: str) -> bool:
        return variable in self.get_variables(style)


def has_instructions(query: str, history: list[Turn]) -> bool:
    """Whether the user gives a system prompt, or a query that names a length or a format."""
    return any(turn.role == "system" for turn in history) or bool(_FORMAT_WORD.search(query))


def _format_turns(user: str, assistant: str, end: str = "\n") -> str:
    speaker = f"{{{{ {{'user': '{user}: ', 'assistant': '{assistant}: '}}.get(turn.role, '') }}}}"
    return f"{{% for turn in history %}}{speaker}{{{{ turn.content }}}}{end}{{% endfor %}}"


def _if_source(text: str) -> str:
    return "{% if source %}" + text + "{% endif %}"


def _unless_instructed(text: str) -> str:
    return "{% if not has_instructions %}" + text + "{% endif %}"


_BRIEFLY = _unless_instructed(" in a sentence or two")
_SUMMARIZE = "Summarize the article" + _unless_instructed(" in one sentence") + "."
_SYSTEM_PROMPT = "{% for turn in history if turn.role == 'system' %}{{ turn.content }}\n\n{% endfor %}"
_PLAIN_DIALOGUE = (
    _if_source("Fact: {{ source }}\n\n")
    + _format_turns("User", "Assistant", " [eot]\n")
    + "User: {{ query }} [eot]\nAssistant:"
)
_DIALOGUE_STOPS = ("[eot]", "\nUser:", "\nAssistant:", "\nFact:")

# Asked for a turn of dialogue, Flan-T5 mostly ignores the source; asked for an answer, it gives a bare
# phrase. This wording elicits complete sentences that use the source.
_ANSWER = (
    _if_source("Article: {{ source }}\n\n")
    + _format_turns("Question", "Answer")
    + "Question: {{ query }}\n\nWrite a full sentence that answers the question."
)

TEMPLATES = {
    "qa": Template(
        name="qa",
        sigma=1.1,
        instruction=_ANSWER,
        chat=_if_source("{{ source }}\n\nUsing the text above, answer" + _BRIEFLY + ": ") + "{{ query }}",
        completion=_PLAIN_DIALOGUE,
        completion_stops=_DIALOGUE_STOPS,
    ),
    "conversation": Template(
        name="conversation",
        sigma=1.0,
        decoder_only_sigma=0.49,
        instruction=_ANSWER,
        chat=_if_source("{{ source }}\n\nUsing the text above, reply" + _BRIEFLY + ": ") + "{{ query }}",
        completion=_PLAIN_DIALOGUE,
        completion_stops=_DIALOGUE_STOPS,
    ),
    "summary": Template(
        name="summary",
        sigma=0.98,
        instruction=_if_source("{{ source }}\n\n") + _SYSTEM_PROMPT + _SUMMARIZE,
        chat=_if_source("{{ source }}\n\n") + _SUMMARIZE,
        completion=_SYSTEM_PROMPT + _if_source("Article: {{ source }}\n\n") + "The article in one sentence:",
        completion_stops=("[eot]", "\nArticle:"),
    ),
}


def get_default_template(example: Example) -> Template:
    """Chosen by the record alone, so that a sample does not depend on the rest of its file."""
    if any(turn.role != "system" for turn in example.turns):
        return TEMPLATES["conversation"]
    return TEMPLATES["qa" if example.get_text("query").strip() else "summary"]


def find_template(template: str | Path | Template) -> Template:
    """A built-in template by name, a Jinja file, or Jinja text."""
    if isinstance(template, Template):
        return template
    if template in TEMPLATES:
        return TEMPLATES[str(template)]
    if "{" in str(template):
        return _parse_user_template("text", str(template))
    if not Path(template).is_file():
        raise make_unknown_name_error("template", str(template), [*TEMPLATES, "or the path of a Jinja file"])
    try:
        return _parse_user_template(Path(template).name, Path(template).read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise KltsError(f"template {template}: not UTF-8 text") from error


def _parse_user_template(label: str, text: str) -> Template:
    try:
        used = _find_variables(text)
    except jinja2.TemplateSyntaxError as error:
        raise KltsError(f"template {label}, line {error.lineno}: {error.message}") from error
    if not used & {"source", "passages"}:
        for name in sorted(used - set(VARIABLES)):
            raise KltsError(f"template {label} has no source: {make_unknown_name_error('variable', name, VARIABLES)}")
        raise KltsError(f"template {label} never uses {{{{ source }}}} or passages, so both prompts would be the same")
    # The digest tells a resumed run that the file has changed.
    return Template(f"{label}@{hashlib.sha256(text.encode()).hexdigest()[:8]}", text, text, text)


@functools.cache
def _compile(text: str) -> jinja2.Template:
    return _JINJA.from_string(text)


@functools.cache
def _find_variables(text: str) -> frozenset[str]:
    return frozenset(jinja2.meta.find_undeclared_variables(_JINJA.parse(text)) - set(_JINJA.globals))
