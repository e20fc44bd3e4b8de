"""A second judge, of another model family than klts's own, for scoring what that one has selected. Needs torch.

    cd scripts && klts evaluate samples.jsonl --judge deberta_judge:judge

It gets the same sentences and evidence as the built-in judge, but none of its lexical rules. This model fails
some verbatim copies when the premise is long, so a sentence also passes by its two closest source sentences.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from klts.text.sentences import get_terms, split_sentences

MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
BATCH_SIZE = 8


def get_closest_sentences(premise: str, hypothesis: str) -> str:
    terms = get_terms(hypothesis)
    spans = sorted(split_sentences(premise), key=lambda span: -len(terms & get_terms(premise[slice(*span)])))
    return " ".join(premise[start:end] for start, end in sorted(spans[:2]))


class DebertaJudge:
    __name__ = MODEL
    scores_sentences = True

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=torch.float32)
        return model.eval(), transformers.AutoTokenizer.from_pretrained(MODEL)

    def __call__(self, premise: str, hypothesis: str) -> float:
        return self.score_all([(premise, hypothesis)])[0]

    def score_all(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        short_pairs = [(get_closest_sentences(*pair), pair[1]) for pair in pairs]
        scores = self._score(set(short_pairs))
        failed = {pair for pair, short in zip(pairs, short_pairs, strict=True) if scores[short] < 0.5}
        scores |= self._score(failed - scores.keys())
        return [max(scores[s], scores[p] if p in failed else 0) for p, s in zip(pairs, short_pairs, strict=True)]

    @torch.inference_mode()
    def _score(self, pairs: set[tuple[str, str]]) -> dict[tuple[str, str], float]:
        scores: dict[tuple[str, str], float] = {}
        for batch in itertools.batched(sorted(pairs, key=lambda pair: len("".join(pair))), BATCH_SIZE):
            (model, tokenizer), texts = self._loaded, map(list, zip(*batch, strict=True))
            inputs = tokenizer(*texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
            probabilities = model(**inputs).logits.softmax(-1)[:, model.config.label2id["entailment"]]
            scores |= zip(batch, probabilities.tolist(), strict=True)
        return scores


judge = DebertaJudge()
