"""The paper's data sets, in their published layouts."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from klts.errors import KltsError, make_unknown_name_error
from klts.text.examples import Example
from klts.text.files import find_files, is_directory, read_records
from klts.text.word_splitting import split_words

# These filters are klts's own; the paper's are not published with it. They apply in this order.
QRECC_FILTERS = {
    "no_answer": "the turn has no answer",
    "no_rewrite": "it has no decontextualized question",
    "no_passage": "none of its passages is in the collection",
    "unsupported": "under half of the answer's words are in the evidence",
}
_ARCHIVE_PREFIX = re.compile(r"^https?://web\.archive\.org/web/[^/]+/")


def read_qrecc(path: str | Path, passages: str | Path) -> tuple[list[Example], dict[str, int]]:
    """QReCC or SCAI-QReCC turns with their evidence, and how many turns each filter dropped.

    `passages` is a JSON Lines file of `id` and `contents`, or a directory of them. It is read once, as a stream.
    """
    turns = [(origin, _Turn(record, origin)) for origin, record in read_records(path)]
    texts, pages = _read_passages(passages, [turn for _, turn in turns])
    examples, dropped = [], dict.fromkeys(QRECC_FILTERS, 0)
    earlier: dict[Any, list[str]] = collections.defaultdict(list)
    for origin, turn in turns:
        if turn.passage_ids:
            evidence = "\n\n".join(texts[i] for i in turn.passage_ids if i in texts)
        else:  # only the page is known, so take its passage that best covers the answer
            evidence = max(pages.get(turn.page, []), key=turn.compute_support, default="")
        passed = (turn.answer, turn.question, evidence, turn.compute_support(evidence) >= 0.5)
        failed = next((name for name, ok in zip(QRECC_FILTERS, passed, strict=True) if not ok), None)
        history = list(earlier[turn.conversation]) if turn.context is None else turn.context
        earlier[turn.conversation] += [turn.question, turn.answer]
        if failed:
            dropped[failed] += 1
        else:
            examples.append(Example(evidence, turn.question, history, turn.id, turn.answer, origin=origin))
    return examples, dropped


class _Turn:
    def __init__(self, record: dict[str, Any], origin: str) -> None:
        def get_field(*names: str) -> Any:
            for name in names:
                if name in record:
                    return record[name]
            raise KltsError(f"{origin}: field {names[0]!r} is missing; is this a QReCC file?")

        self.conversation = get_field("Conversation_no")
        self.id = f"{self.conversation}_{get_field('Turn_no')}"
        self.question = str(get_field("Rewrite", "Truth_rewrite") or "").strip()
        self.answer = str(get_field("Answer", "Truth_answer") or "").strip()
        self.context = record.get("NewContext", record.get("Context"))
        self.passage_ids = record.get("Truth_passages") or []
        self.page = _normalize_url(str(record.get("Answer_URL") or ""))

    def compute_support(self, evidence: str) -> float:
        answer_words = set(split_words(self.answer))
        return len(answer_words & set(split_words(evidence))) / max(len(answer_words), 1)


def _normalize_url(url: str) -> str:
    """Returns the same URL for a page and its archived copy."""
    return _ARCHIVE_PREFIX.sub("", url).partition("#")[0].partition("://")[2].rstrip("/")


def _read_passages(passages: str | Path, turns: list[_Turn]) -> tuple[dict[str, str], dict[str, list[str]]]:
    required_ids = {i for turn in turns for i in turn.passage_ids}
    pages: dict[str, list[str]] = {turn.page: [] for turn in turns if turn.page and not turn.passage_ids}
    texts = {}
    for file in find_files(passages, "**/*.jsonl") if is_directory(passages) else [passages]:
        for origin, record in read_records(file):
            for name in ("id", "contents"):
                if not isinstance(record.get(name), str):
                    raise KltsError(f"{origin}: field {name!r} must be text")
            if record["id"] in required_ids:
                texts[record["id"]] = record["contents"]
            if (page := _normalize_url(record["id"].rpartition("_p")[0])) in pages:
                pages[page].append(record["contents"])
    return texts, pages


def read_xlsum(path: str | Path, language: str | None = None, split: str = "val") -> Iterator[Example]:
    """One XL-Sum file or, of a directory of `LANGUAGE_SPLIT.jsonl` files, one language or all."""
    paths = find_files(path, f"**/*_{split}.jsonl") if is_directory(path) else [str(path)]
    files = {Path(file).stem.rpartition("_")[0] or Path(file).stem: file for file in paths}
    if not files:
        raise KltsError(f"{path} has no file named LANGUAGE_{split}.jsonl")
    if language is not None and language not in files:
        raise make_unknown_name_error("language", language, files)
    for name in [language] if language else files:
        for origin, record in read_records(files[name], {"source": "text", "reference": "summary"}):
            yield Example.from_record(record | {"language": name}, origin)
