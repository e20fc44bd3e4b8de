"""Validates records that have a response, and scores them with a judge."""

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from klts.errors import KltsError
from klts.judging.verdicts import Judge, Response, ResponseScorer
from klts.outputs import Sample
from klts.storage.manifests import check_format
from klts.text.examples import Example

# Scores are stored after each chunk, so a chunk is sized to take about this long.
_CHUNK_SECONDS = 20
_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 16, 1024


def as_scorable(sample: Sample | Example | Mapping[str, Any], origin: str) -> Example:
    """Returns the record as an example whose `extra` holds a validated response."""
    example = Example.from_record(sample.record() if isinstance(sample, Sample) else sample, origin)
    if not isinstance(example.extra.get("response"), str):
        raise example.make_error("response", "must be text" if "response" in example.extra else "is missing")
    if isinstance(example.extra.get("settings"), dict):
        check_format(example.extra["settings"])
    for name, kind in [("token_ids", int), ("rank", int), ("temperature", int | float)]:
        # Another system's field of the same name is ignored unless it is a list.
        values = example.extra.get(name)
        if isinstance(values, list) and not all(isinstance(value, kind) for value in values):  # type: ignore[arg-type]
            raise example.make_error(name, "must be a list with a number for each token")
    return example


def validate_responses(examples: Iterable[Example], judge: Judge) -> None:
    """Raises for the first response that `judge` would refuse."""
    validate = getattr(judge, "validate_response", None)
    for example in examples if validate else ():
        try:
            validate(example.extra["response"])  # type: ignore[misc]
        except KltsError as error:
            raise example.make_error("response", str(error)) from error


def score_in_chunks(
    examples: Iterable[Example], judge: Judge, cite: bool = False
) -> Iterator[list[tuple[Example, dict[str, Any]]]]:
    """Yields the examples in order with the fields that they gain, a chunk at a time.

    A chunk ends only where the source changes, so that equal responses to one source are judged once.
    """
    groups, size = (list(group) for _, group in itertools.groupby(examples, lambda e: e.evidence_text)), _MIN_CHUNK_SIZE
    while True:
        chunk: list[Example] = []
        while len(chunk) < size and (group := next(groups, None)):
            chunk += group
        if not chunk:
            return
        start = time.monotonic()
        scores = ResponseScorer(judge).build_fields([Response(e, e.extra["response"]) for e in chunk], cite)
        size = min(max(int(size * _CHUNK_SECONDS / (time.monotonic() - start + 1e-9)), 1), 4 * size, _MAX_CHUNK_SIZE)
        yield list(zip(chunk, scores, strict=True))


def score_examples(examples: Iterable[Example], judge: Judge) -> Iterator[tuple[Example, float | None]]:
    return ((e, fields["attribution"]) for chunk in score_in_chunks(examples, judge) for e, fields in chunk)
