"""A validated input record."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from klts.errors import KltsError
from klts.text.conversations import Passage, Turn, parse_passage, parse_turns
from klts.text.fields import ALIASES, FIELDS, normalize_field_name
from klts.text.values import describe_type, to_json_value, to_text


@dataclasses.dataclass(frozen=True)
class Example:
    """A source with a question about it, or else a ready pair of prompts.

    Attributes:
      source: text, or a list of passages.
      query: the question. Without one, the source is summarized.
      history: the earlier turns, oldest first: alternating strings, `[question, answer]` pairs or chat messages.
      id: part of the random key, and copied to the output.
      reference: the expected answer, or a list of them.
      prompt: a ready prompt with the source.
      prompt_without_source: the same prompt without it.
      extra: other fields, which are copied to the output.
      origin: the file and line, for error messages.
      system: a system prompt.
      messages: chat messages in place of `query` and `history`. A final assistant message is the reference.
    """

    source: Any = None
    query: Any = None
    history: Any = None
    id: Any = None
    reference: Any = None
    prompt: Any = None
    prompt_without_source: Any = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    origin: str = dataclasses.field(default="example", compare=False, repr=False)
    system: Any = None
    messages: Any = None

    def __post_init__(self) -> None:
        for name in FIELDS:
            object.__setattr__(self, name, to_json_value(getattr(self, name), is_text=name != "id"))
        if (self.prompt is None) != (self.prompt_without_source is None):
            absent = "prompt" if self.prompt is None else "prompt_without_source"
            raise self.make_error(absent, "is missing; prompt and prompt_without_source come as a pair")
        if self.prompt is None and self.source is None:
            raise self.make_error("source", "is missing (--field source=NAME reads it from another field)")
        texts = [self.source_text, self.get_text("query"), self.get_text("prompt")]
        _ = self.get_text("prompt_without_source"), self.references
        if not (self.turns or any(text.strip() for text in texts)):
            raise self.make_error("source", "is empty, and there is no query either")
        for name, value in self.record().items():  # every field is copied to the output, as strict JSON
            try:
                json.dumps([name, value], ensure_ascii=False, allow_nan=False).encode()
            except UnicodeEncodeError as error:
                raise self.make_error(name, "holds half of a Unicode surrogate pair") from error
            except TypeError as error:
                raise self.make_error(name, f"does not fit in JSON: {error}") from error
            except ValueError as error:
                raise self.make_error(name, "holds a number that is NaN or infinite") from error

    @classmethod
    def from_record(cls, record: Any, origin: str = "example") -> "Example":
        """Validates a mapping of fields. `origin` locates it in error messages."""
        if isinstance(record, Example):
            return record
        if not isinstance(record, Mapping):
            raise KltsError(f"{origin}: a record must be an object with a source, not {describe_type(record)}")
        names = [_match_field_name(name, record) for name in record]
        values = {
            name: to_json_value(value, is_text=ALIASES["query"] == normalize_field_name(name) or name in FIELDS[1:])
            for name, value in zip(names, record.values(), strict=True)
        }
        if _is_columnar(values):
            advice = "pass one dict per record, such as dataset.select(range(3)) or frame.to_dict('records')"
            raise KltsError(f"{origin}: every field is a list of {len(values['id'])}, like a dict of columns; {advice}")
        known = {name: values[name] for name in FIELDS if values.get(name) is not None}
        passthrough = ["system", "messages"] if _is_format_1_sample(values) else []
        if "source" in known and "prompt_without_source" not in known:
            passthrough.append("prompt")  # another system's prompt
        known = {name: value for name, value in known.items() if name not in passthrough}
        return cls(**known, extra={name: value for name, value in values.items() if name not in known}, origin=origin)

    def record(self) -> dict[str, Any]:
        """Returns the fields as they were given."""
        known = {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}
        return {**known, **self.extra}

    def make_error(self, field: str, problem: str) -> KltsError:
        return KltsError(f"{self.origin}: field {field!r} {problem}")

    def get_text(self, field: str) -> str:
        """Returns the text that the model reads for `field`, or "" if it is absent."""
        return self._conversation[1] if field == "query" else self._get_own_text(field)

    @property
    def passages(self) -> list[Passage]:
        """A source that is not a list is one passage."""
        if not isinstance(self.source, list):
            return [Passage(self.get_text("source"))]
        return self._parse("source", lambda: list(map(parse_passage, self.source)))

    @property
    def source_text(self) -> str:
        return "\n\n".join(map(str, self.passages))

    @property
    def evidence(self) -> list[Passage]:
        """What a response is judged against: the source or, for ready prompts without one, the whole prompt."""
        return self.passages if self.source_text else [Passage(self.get_text("prompt"))]

    @property
    def evidence_text(self) -> str:
        return self.source_text or self.get_text("prompt")

    @property
    def turns(self) -> list[Turn]:
        """The system prompt and the turns before the query."""
        return self._conversation[0]

    @property
    def references(self) -> list[str]:
        given = self._conversation[2] if self.reference is None else self.reference
        texts = self._parse("reference", lambda: list(map(to_text, given if isinstance(given, list) else [given])))
        return [text for text in texts if text.strip()]

    def compute_digest(self) -> bytes:
        """Identifies the example for its random key, independent of its index in a file."""
        texts = [self.get_text(name) for name in ("query", "prompt", "prompt_without_source")]
        identity = ["" if self.id is None else str(self.id), self.source_text, self.turns, *texts]
        # A spreadsheet may save a line break within a cell as CRLF.
        return hashlib.sha256(json.dumps(identity).replace("\\r\\n", "\\n").encode()).digest()

    @functools.cached_property
    def _conversation(self) -> tuple[list[Turn], str, str]:
        """The earlier turns, the query, and the answer with which `messages` ends."""
        query, system, answer = self._get_own_text("query"), self._get_own_text("system"), ""
        turns = self._parse("history", lambda: parse_turns(self.history, ends_with_user=not query.strip()))
        messages = self._parse("messages", lambda: parse_turns(self.messages, ends_with_user=not query.strip()))
        if messages and turns:
            raise self.make_error("messages", "replaces history; give one of them")
        if [turn.role for turn in messages[-2:]] == ["user", "assistant"] and query in ("", messages[-2].content):
            answer = messages.pop().content
        if messages and messages[-1].role == "user" and query in ("", messages[-1].content):
            query = messages.pop().content
        return [Turn("system", system)] * bool(system.strip()) + turns + messages, query, answer

    def _get_own_text(self, field: str) -> str:
        text = self._parse(field, lambda: to_text(getattr(self, field)))
        if text.strip() or field not in ALIASES:
            return text
        aliased = (value for name, value in self.extra.items() if normalize_field_name(name) == ALIASES[field])
        return self._parse(field, lambda: to_text(next(aliased, None))) or text

    def _parse[T](self, field: str, parse: Callable[[], T]) -> T:
        try:
            return parse()
        except TypeError as error:
            raise self.make_error(field, str(error)) from error


def as_examples(records: Iterable[Any]) -> Iterator[Example]:
    """Validates mappings, and passes `Example`s through. A single record counts as a list of one."""
    if isinstance(records, Mapping | Example | str):
        records = [records]
    return (Example.from_record(record, f"example {i + 1}") for i, record in enumerate(records))


def digest_examples(examples: Iterable[Example]) -> str:
    """Returns a digest by which a resumed run detects changed input."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example.record(), ensure_ascii=False).encode())
    return digest.hexdigest()[:16]


def _match_field_name(name: Any, record: Mapping[Any, Any]) -> str:
    normalized = normalize_field_name(name)
    return normalized if normalized in FIELDS and normalized not in record else str(name)


def _is_columnar(values: dict[str, Any]) -> bool:
    lengths = {len(value) if isinstance(value, list) else None for value in values.values()}
    return "id" in values and len(lengths) == 1 and None not in lengths


def _is_format_1_sample(values: dict[str, Any]) -> bool:
    """Format 1 passed `system` and `messages` through unread, so they may hold anything."""
    settings = values.get("settings")
    return isinstance(settings, dict) and "klts" in settings and settings.get("format") == 1
