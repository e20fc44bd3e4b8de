"""The metrics of a set of samples, with bootstrap intervals over examples."""

import collections
import itertools
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from klts.evaluation.diversity import compute_self_bleu4_scores
from klts.evaluation.scoring import as_scorable, score_in_chunks, validate_responses
from klts.evaluation.usable import ScoredResponse, count_usable
from klts.generation_stats import format_count
from klts.judging.model_judge import find_judge
from klts.judging.verdicts import Judge
from klts.outputs import Sample
from klts.storage.record_log import Record
from klts.text import word_overlap
from klts.text.examples import Example
from klts.text.word_splitting import split_words

METRICS = {
    "usable": "supported, on-topic and distinct responses per example",
    "attribution": "probability that the source entails the weakest sentence",
    "var_rank": "variance of the tokens' ranks",
    "self_bleu4": "BLEU-4 against all other samples",
    "prompt_self_bleu4": "BLEU-4 against the samples of the same prompt",
    "off_top_share": "tokens that were not the model's first choice",
    "length": "words in a response",
    "copied_share": "words copied from the source, in runs of four",
    "rouge_l": "ROUGE-L against the reference",
    "f1": "word F1 against the reference",
    "mean_temperature": "temperature of the average token",
}
RESAMPLE_COUNT = 1000


def evaluate(
    samples: Iterable[Sample | Mapping[str, Any]], judge: str | Path | Judge | None = None, *, cite: bool = False
) -> Record:
    """Returns the metrics of `samples` and their intervals.

    Args:
      samples: klts's samples, or any records with a `source` and a `response`.
      judge: a model by name or directory, or a function of a source and a response. None is flan-t5-base.
      cite: adds `sentences`, a list with that field of each sample.
    """
    examples, scorer = [as_scorable(sample, f"sample {i + 1}") for i, sample in enumerate(samples)], find_judge(judge)
    validate_responses(examples, scorer)
    accumulator, sentences = MetricAccumulator(), []
    for example, fields in itertools.chain.from_iterable(score_in_chunks(examples, scorer, cite)):
        accumulator.add(example, fields["attribution"])
        sentences.append(fields.get("sentences"))
    warn_of_unscored(accumulator.unscored_count)
    return accumulator.summarize() | ({"sentences": sentences} if cite else {})


def warn_of_unscored(count: int) -> None:
    if count:
        problem = f"{format_count(count, 'sample')} got no attribution, since the judge cannot read the text"
        logging.getLogger("klts").warning(f"{problem}; pass a multilingual model as --judge")


class MetricAccumulator:
    """Keeps a sum and a count per metric and example, from which every metric can be resampled."""

    def __init__(self) -> None:
        self.unscored_count = 0
        self._example_indices: dict[bytes, int] = {}
        self._sums: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
        self._samples: list[tuple[int, Any, list[str]]] = []  # example index, token ids, words
        self._responses: dict[int, list[ScoredResponse]] = collections.defaultdict(list)

    def add(self, example: Example, attribution: float | None) -> None:
        index = self._example_indices.setdefault(example.compute_digest(), len(self._example_indices))
        words = split_words(example.extra["response"])
        lists = {name: value for name, value in example.extra.items() if isinstance(value, list)}
        self._samples.append((index, lists.get("token_ids"), words))
        self.unscored_count += attribution is None
        if attribution is not None:
            self._responses[index].append(ScoredResponse.create(example, attribution))
        self._accumulate("attribution", index, attribution or 0, attribution is not None)
        self._accumulate("length", index, len(words))
        copied_count = word_overlap.count_copied_words(words, example.evidence_text)
        self._accumulate("copied_share", index, copied_count, len(words))
        ranks, temperatures = np.array(lists.get("rank", []), float), lists.get("temperature", [])
        self._accumulate("rank", index, ranks.sum(), len(ranks))
        self._accumulate("squared_rank", index, ranks @ ranks, len(ranks))
        self._accumulate("off_top_share", index, int(np.count_nonzero(ranks)), len(ranks))
        self._accumulate("mean_temperature", index, sum(temperatures), len(temperatures))
        if references := [split_words(text) for text in example.references]:
            self._accumulate("rouge_l", index, max(word_overlap.compute_rouge_l(words, r) for r in references))
            self._accumulate("f1", index, max(word_overlap.compute_word_f1(words, r) for r in references))

    def resample(self) -> dict[str, Float[np.ndarray, " 1+resamples"]]:
        """Returns each metric on the examples as they are, and then on each bootstrap resample of them.

        Accumulators of the same examples in the same order share their resamples, so differences are paired.
        """
        self._accumulate_self_bleu()
        self._sums["usable"] = {index: np.array([count_usable(group), 1.0]) for index, group in self._responses.items()}
        names = [*METRICS, "rank", "squared_rank"]
        size, rng = len(self._example_indices), np.random.default_rng(0)
        sums = np.zeros((size, len(names), 2))
        for column, name in enumerate(names):
            for index, pair in self._sums[name].items():
                sums[index, column] = pair
        resample_counts = (
            np.bincount(rng.integers(size or 1, size=size), minlength=size) for _ in range(RESAMPLE_COUNT)
        )
        totals = np.array(
            [np.tensordot(counts, sums, 1) for counts in itertools.chain([np.ones(size)], resample_counts)]
        )
        with np.errstate(invalid="ignore"):
            means = dict(zip(names, (totals[..., 0] / totals[..., 1]).T, strict=True))
        means["var_rank"] = np.maximum(means.pop("squared_rank") - means.pop("rank") ** 2, 0)
        return means

    def summarize(self) -> Record:
        """Returns the metrics and their 95% intervals. One that the records cannot give is None."""
        known = {name: values for name, values in self.resample().items() if not math.isnan(values[0])}
        return {
            "examples": len(self._example_indices),
            "samples": len(self._samples),
            "unscored": self.unscored_count,
            **{name: float(known[name][0]) if name in known else None for name in METRICS},
            "intervals": {name: compute_interval(values) for name, values in known.items()},
        }

    def _accumulate(self, name: str, index: int, total: float, count: float = 1) -> None:
        self._sums[name][index] = self._sums[name].get(index, 0) + np.array([total, count], float)

    def _accumulate_self_bleu(self) -> None:
        """A resample reweights the samples' scores and keeps their references, since a duplicate would score 1."""
        self._sums["self_bleu4"], self._sums["prompt_self_bleu4"] = {}, {}
        has_ids = all(ids is not None for _, ids, _ in self._samples)
        texts = [ids if has_ids else words for _, ids, words in self._samples]
        for i, score in compute_self_bleu4_scores(texts).items():
            self._accumulate("self_bleu4", self._samples[i][0], score)
        by_example = collections.defaultdict(list)
        for (index, _, _), text in zip(self._samples, texts, strict=True):
            by_example[index].append(text)
        for index, group in by_example.items():
            for score in compute_self_bleu4_scores(group).values():
                self._accumulate("prompt_self_bleu4", index, score)


def compute_interval(resampled: Float[np.ndarray, " 1+resamples"]) -> list[float]:
    return np.nanpercentile(resampled[1:], [2.5, 97.5]).tolist()
