"""Builds an example's two prompts, truncated to the token limit."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from klts.errors import KltsError
from klts.text.chat import ChatFormat
from klts.text.conversations import Passage, Turn
from klts.text.examples import Example
from klts.text.fields import normalize_field_name
from klts.text.questions import refuse_unread_question
from klts.text.templates import TEMPLATES, VARIABLES, Style, Template, get_default_template
from klts.text.tokenizer import BREAK, Vocabulary

# Text beyond this many characters (or 32 for each token that fits) is not tokenized. The count of dropped tokens
# is then extrapolated, so that a huge source costs about as much as reading it.
MAX_TOKENIZED_CHARACTERS = 50_000
_TEMPLATE_BYTES = 200  # an upper bound for the built-in templates


@dataclasses.dataclass(frozen=True)
class Prompt:
    """The prompts of the two streams, as token ids and as text."""

    ids: list[int]
    ids_without_source: list[int]
    text: str
    text_without_source: str
    template: Template | None = None  # None for a record's ready prompts
    stops: tuple[str, ...] = ()
    source_tokens_dropped: int = 0
    history_turns_dropped: int = 0
    unknown_fraction: float = 0.0  # of the source's characters, which became the unknown token


class TokenizedText:
    """A user's text that can be sliced by token and cannot spell a control token."""

    def __init__(self, text: str, vocabulary: Vocabulary, max_tokens: int) -> None:
        text = text.replace(BREAK, "").replace("\r\n", "\n").strip()
        self._prefix = text[: max(MAX_TOKENIZED_CHARACTERS, 32 * max_tokens)]
        self._offsets = vocabulary.compute_offsets(self._prefix)
        self.prefix_token_count = len(self._offsets.ends)
        self.token_count = round(self.prefix_token_count * len(text) / max(len(self._prefix), 1))
        self.unknown_fraction = self._offsets.unknown_character_count / max(len("".join(self._prefix.split())), 1)

    def get_text(self, stop: int | None = None, start: int = 0) -> str:
        """Returns the text of the tokens from `start` up to `stop`."""
        first, last = self._get_offset(start), self._get_offset(self.prefix_token_count if stop is None else stop)
        cuts = [first, *(cut for cut in self._offsets.breaks if first < cut < last), last]
        return BREAK.join(self._prefix[a:b] for a, b in itertools.pairwise(cuts))

    def _get_offset(self, token_index: int) -> int:
        if token_index == 0:
            return 0
        return len(self._prefix) if token_index >= self.prefix_token_count else self._offsets.ends[token_index - 1]


@dataclasses.dataclass(frozen=True)
class PromptBuilder:
    """Renders and tokenizes examples for one model.

    Attributes:
      max_tokens: a longer prompt is truncated.
      template: None selects one by each example's fields.
      chat_format: required by the chat style.
      model_limit: a prompt that is still longer than this is refused.
      template_sigmas: as in `Options`.
    """

    vocabulary: Vocabulary
    style: Style
    max_tokens: int
    template: Template | None = None
    chat_format: ChatFormat | None = None
    model_limit: int | None = None
    template_sigmas: tuple[tuple[str, float], ...] = ()

    def build(self, example: Example) -> Prompt:
        template = self.get_template(example)
        prompt = self._build_verbatim(example) if template is None else self._build_from_template(example, template)
        if self.model_limit and len(prompt.ids) > self.model_limit:
            limit = f"this model's attention takes at most {self.model_limit:,}; lower --max-input-tokens"
            raise example.make_error("source", f"makes a prompt of {len(prompt.ids):,} tokens, and {limit}")
        return prompt

    def get_template(self, example: Example) -> Template | None:
        """Returns the example's template, with the default sigma for this model's style."""
        if example.prompt is not None:
            return None
        template = self.template or get_default_template(example)
        sigma = template.sigma if self.style == "instruction" else template.decoder_only_sigma or template.sigma
        return dataclasses.replace(template, sigma=dict(self.template_sigmas).get(template.name, sigma))

    def validate(self, example: Example) -> None:
        """Raises what `build` would, without tokenizing the many examples that cannot fail."""
        query, turns = example.get_text("query"), example.turns
        untruncated = query + "".join(f" system: {text} " for role, text in turns if role == "system")
        # A history is truncated to fit, but a chat template may refuse it, and it may lack a question.
        has_safe_history = not turns or (self.style != "chat" and query.replace(BREAK, "").strip())
        has_safe_tokens = not self.vocabulary.exceeds_embedding and self.max_tokens <= (self.model_limit or 2**31)
        is_safe = self.template is None and example.prompt is None and has_safe_history and has_safe_tokens
        if not is_safe or len(untruncated.encode()) + _TEMPLATE_BYTES > self.max_tokens:
            self.build(example)
        elif not query.strip():
            refuse_unread_question(example)

    def _build_from_template(self, example: Example, template: Template) -> Prompt:
        """Truncates the source first, to no less than half of `max_tokens`; then the oldest turns; then the source."""
        source = self._tokenize(example.source_text)
        query, turns = self._tokenize(example.get_text("query")).get_text(), example.turns
        if not query and turns and turns[-1].role == "user":
            query, turns = self._tokenize(turns[-1].content).get_text(), turns[:-1]
        uses_query = template.uses_variable(self.style, "query")
        if not query and (uses_query or self.template is None):
            refuse_unread_question(example)
        if not query and uses_query and template.name in TEMPLATES:
            raise example.make_error("query", f"is missing, and the template {template.name} needs one")
        history = [Turn(role, self._tokenize(content).get_text()) for role, content in turns]
        fields = {name: self._escape(value) for name, value in _get_used_fields(example, template, self.style).items()}

        def render(source_token_count: int, history: list[Turn]) -> tuple[str, list[int]]:
            source_text, passages = source.get_text(source_token_count), []
            if source_text and template.uses_variable(self.style, "passages"):
                is_whole = source_token_count >= source.token_count
                kept = _truncate_passages(example.passages, math.inf if is_whole else len(source_text))
                passages = [Passage(*map(self._escape, passage)) for passage in kept]
            try:
                text = self._render(template, source_text, query, history, fields | {"passages": passages})
                # A chat template writes its own start token.
                return text.replace(BREAK, ""), self.vocabulary.encode(text, self.style != "chat")
            except KltsError as error:
                raise KltsError(f"{example.origin}: {error}") from error

        kept_count = min(source.prefix_token_count, self.max_tokens)
        text, ids = render(kept_count, history)
        min_count = min(kept_count, self.max_tokens // 2)
        while (excess := len(ids) - self.max_tokens) > 0:
            if kept_count > min_count:
                kept_count = max(kept_count - excess, min_count)
            elif any(turn.role != "system" for turn in history):
                history = self._drop_oldest_turns(history, excess)
                kept_count = min(source.prefix_token_count, self.max_tokens)  # the source gets any freed tokens
            elif kept_count:
                kept_count = max(kept_count - excess, 0)
            else:
                raise self._make_length_error(example, "query", len(ids))
            text, ids = render(kept_count, history)

        text_without_source, ids_without_source = render(0, history)
        return Prompt(
            ids=ids,
            ids_without_source=ids_without_source[-self.max_tokens :],
            text=text,
            text_without_source=text_without_source,
            template=template,
            stops=template.completion_stops if self.style == "completion" else (),
            source_tokens_dropped=source.token_count - kept_count,
            history_turns_dropped=len(turns) - len(history),
            unknown_fraction=source.unknown_fraction,
        )

    def _tokenize(self, text: str) -> TokenizedText:
        return TokenizedText(text, self.vocabulary, self.max_tokens)

    def _escape(self, value: Any) -> Any:
        """Returns a JSON value whose strings cannot spell a control token."""
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape, value))
        return self._tokenize(value).get_text() if isinstance(value, str) else value

    def _render(self, template: Template, source: str, query: str, history: list[Turn], others: dict[str, Any]) -> str:
        text = template.render(self.style, source, query, history, others)
        if self.style != "chat" or self.chat_format is None:
            return text
        earlier_turns = [] if template.uses_variable("chat", "history") else history
        return self.chat_format.format_prompt([*earlier_turns, Turn("user", text)])

    def _drop_oldest_turns(self, history: list[Turn], token_count: int) -> list[Turn]:
        """Drops whole exchanges of about `token_count` tokens. System turns stay."""
        kept: list[Turn] = []
        is_dropping = True
        for turn in history:
            is_dropping = is_dropping and (token_count > 0 or turn.role != "user")
            if is_dropping and turn.role != "system":
                token_count -= len(self.vocabulary.compute_offsets(turn.content).ends) + 2
            else:
                kept.append(turn)
        return kept

    def _build_verbatim(self, example: Example) -> Prompt:
        """Truncates what only the first prompt has, between the prefix and the suffix that both share."""
        text, text_without_source = example.get_text("prompt"), example.get_text("prompt_without_source")
        try:
            ids, short_ids = self.vocabulary.encode(text), self.vocabulary.encode(text_without_source)
        except KltsError as error:
            raise KltsError(f"{example.origin}: {error}") from error
        if len(short_ids) > self.max_tokens:
            raise self._make_length_error(example, "prompt_without_source", len(short_ids))
        excess = max(len(ids) - self.max_tokens, 0)
        if excess:
            prefix = count_common_prefix(ids, short_ids)
            suffix = count_common_prefix(ids[prefix:][::-1], short_ids[prefix:][::-1])
            # A token or two may differ at each boundary. With more, truncation might remove the question.
            unshared = len(short_ids) - prefix - suffix
            if unshared > 4 or prefix + suffix + 2 * unshared > self.max_tokens:
                raise self._make_length_error(example, "prompt", len(ids))
            stop = len(ids) - suffix - 2 * unshared
            ids = ids[: stop - excess] + ids[stop:]
        return Prompt(ids, short_ids, text, text_without_source, source_tokens_dropped=excess)

    def _make_length_error(self, example: Example, field: str, token_count: int) -> KltsError:
        limit = f"the limit is {self.max_tokens} (--max-input-tokens), and only source and history are truncated"
        return example.make_error(field, f"makes a prompt of {token_count} tokens; {limit}")


def _get_used_fields(example: Example, template: Template, style: Style) -> dict[str, Any]:
    """Returns the record's other fields that `template` names. `messages` may end with the reference."""
    names = template.get_variables(style) - {*VARIABLES, "reference", "messages"}
    fields = {normalize_field_name(name): value for name, value in example.record().items()} | example.record()
    return {name: fields[name] for name in names if fields.get(name) is not None}


def _truncate_passages(passages: list[Passage], character_count: float) -> Iterator[Passage]:
    """Yields what the first `character_count` characters of the joined source hold."""
    for passage in passages:
        text_capacity = character_count - (len(str(passage)) - len(passage.text))
        if text_capacity <= 0:
            return
        yield passage._replace(text=passage.text[: int(min(text_capacity, len(passage.text)))])
        character_count -= len(str(passage)) + len("\n\n")


def count_common_prefix(first: list[Any], second: list[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
