"""What the terminal and the page both show: samples in columns under their example, coloured by token."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from klts.storage.record_log import Record
from klts.text.conversations import Passage
from klts.text.escaping import escape_controls
from klts.text.examples import Example
from klts.views.labels import identify_setting, label_settings

# Blue, through off-white, to orange. Dark text is legible on all, and colour-blind readers can tell them apart.
_LOW_COLOUR, _MIDDLE_COLOUR, _HIGH_COLOUR = (110, 170, 245), (240, 238, 232), (247, 178, 103)
_MIDDLE_HEX = "#" + bytes(_MIDDLE_COLOUR).hex()
LEGEND = {"0 (greedy)": 0.0, "¼": 0.25, "½": 0.5, "¾": 0.75, "1 (unguided)": 1.0}
LEGEND_TITLE = "Each token's temperature, as a fraction of the base:"
LEGEND_NOTE = "Blue is where the source changed the prediction, not what is true."
_END_TOKEN = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])\s*")
FINISH_NOTES = {"length": "… (cut off at the token limit)", "error": " (failed: NaN logits)"}
_REJECTION_NOTES = {
    "duplicate": "repeats an accepted response",
    "off_topic": "does not answer the question",
    "unlikely": "much less likely than other candidates",
    "repetitive": "repeats its own words",
    "unscored": "the judge cannot read it",
    "unsupported": "not supported by the source",
    "incomplete": "incomplete",
}


class TokenView(NamedTuple):
    text: str
    colour: str  # empty for a sentence's number
    details: str


class ExampleView(NamedTuple):
    """One example, and its samples under the label of each setting."""

    example: Example
    columns: dict[str, list[Record]]

    def format_inputs(self, max_characters: int) -> list[tuple[str, str]]:
        """Returns a label and a text for each input."""
        example = self.example
        passages = [passage for passage in example.passages if str(passage)]
        lines = [
            (_label_passage(passage, number, len(passages)), passage.text) for number, passage in enumerate(passages, 1)
        ]
        lines += [(turn.role.capitalize(), turn.content) for turn in example.turns]
        lines += [("Query", example.get_text("query"))]
        if not passages:
            lines.append(("Prompt", example.get_text("prompt")))
        elif not example.get_text("query"):
            lines.append(("Prompt without the source", example.get_text("prompt_without_source")))
        return [
            (escape_controls(label), escape_controls(text[:max_characters]) + "…" * (len(text) > max_characters))
            for label, text in lines
            if text
        ]

    def iter_rows(self) -> Iterator[tuple[Record | None, ...]]:
        return itertools.zip_longest(*self.columns.values())


def _label_passage(passage: Passage, number: int, count: int) -> str:
    details = ", ".join(str(part)[:80] for part in (passage.id, passage.title) if part not in (None, ""))
    return ("Source" if count == 1 else f"Passage {number}") + f" ({details})" * bool(details)


def get_colour(temperature_ratio: float) -> str:
    """Returns the colour for a temperature, given as a fraction of the base temperature."""
    position = 2 * min(max(temperature_ratio, 0.0), 1.0)
    start, end, weight = (_LOW_COLOUR, _MIDDLE_COLOUR, position)
    if position >= 1:
        start, end, weight = _MIDDLE_COLOUR, _HIGH_COLOUR, position - 1
    return "#" + "".join(f"{round(a + (b - a) * weight):02x}" for a, b in zip(start, end, strict=True))


def iter_tokens(record: Record) -> Iterator[TokenView]:
    """Yields the tokens, with each sentence's number after it if the record has citations."""
    if "tokens" not in record:
        yield TokenView(escape_controls(record["response"]), _MIDDLE_HEX, "no per-token figures")
        return
    is_selected = record["settings"].get("select")
    base = record["candidate" if is_selected else "settings"]["temperature"]
    sentence_ends, response = list(enumerate((s["end"] for s in _get_sentences(record)), 1)), ""
    columns = (record[name][: _count_shown_tokens(record)] for name in ("tokens", "kl", "temperature", "rank"))
    for text, kl, temperature, rank in zip(*columns, strict=True):
        divergence = "not measured" if kl is None else "infinite" if kl > 1e38 else f"{kl:.3g}"
        details = f"KL {divergence} · temperature {temperature:.3g} · rank {rank}"
        yield TokenView(escape_controls(text), get_colour(temperature / base if base else 0), details)
        response = (response + text).lstrip()
        while sentence_ends and sentence_ends[0][1] <= len(response):
            yield TokenView(f"[{sentence_ends.pop(0)[0]}]", "", "")


def _count_shown_tokens(record: Record) -> int:
    """Leaves out the end token, and the tokens of a stop string. T5X's rows have no `finish_reason`."""
    tokens, reason = record["tokens"], record.get("finish_reason")
    if reason == "stop":
        lengths = itertools.accumulate(map(len, tokens), initial=len("".join(tokens).lstrip()) - len("".join(tokens)))
        return min(sum(length < len(record["response"]) for length in lengths), len(tokens))
    is_special = bool(tokens and _END_TOKEN.fullmatch(tokens[-1])) and not record["response"].endswith(tokens[-1])
    return len(tokens) - (reason == "eos" or (reason is None and is_special))


def format_verdict(record: Record) -> str:
    """Returns whether selection accepted the sample, or "" without selection."""
    if not record["settings"].get("select"):
        return ""
    verdict = "accepted" if record["accepted"] else f"not accepted: {_REJECTION_NOTES[record['rejection']]}"
    return verdict + _format_attribution(record)


def format_citations(record: Record, max_characters: int) -> list[str]:
    """Returns a line for each sentence, with the text that it cites."""
    lines = []
    for number, sentence in enumerate(_get_sentences(record), 1):
        text = "no support found"
        if citation := sentence["citation"]:
            passage = Example.from_record(record).evidence[citation["passage"]]
            quote = " ".join(passage.text[citation["start"] : citation["end"]].split())
            labels = [str(label) for label in (passage.id, passage.title) if label not in (None, "")]
            text = " ".join([*labels, f"“{quote[:max_characters]}{'…' * (len(quote) > max_characters)}”"])
        lines.append(escape_controls(f"[{number}] {text}{_format_attribution(sentence)}"))
    return lines


def _get_sentences(record: Record) -> list[Record]:
    return record["sentences"] if record["settings"].get("cite") else []


def _format_attribution(scored: Record) -> str:
    return "" if scored["attribution"] is None else f" (attribution {scored['attribution']:.2f})"


def group_by_example(records: Iterable[Record]) -> list[ExampleView]:
    groups: dict[bytes, tuple[Example, list[Record]]] = {}
    for record in records:
        example = Example.from_record(record)
        groups.setdefault(example.compute_digest(), (example, []))[1].append(record)
    views = []
    for example, samples in groups.values():
        labels = label_settings(sample["settings"] for sample in samples)
        views.append(ExampleView(example, {label: [] for label in labels.values()}))
        for sample in samples:
            views[-1].columns[labels[identify_setting(sample["settings"])]].append(sample)
    return views
