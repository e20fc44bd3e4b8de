"""Scores whole responses, and cites the source for each sentence."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from klts.errors import KltsError
from klts.identity import identify_function
from klts.judging.claims import Claim, asks_for_fact, extract_claims, get_question
from klts.text.examples import Example
from klts.text.sentences import get_last_sentence, get_terms

Pair = tuple[str, str]  # a premise and a hypothesis
# A function of a source and a response that returns a probability. It may have these attributes:
#   score_all(pairs): called in its place; may return None for a pair that it cannot score.
#   validate_response(response): called for each record beforehand.
#   scores_sentences: if true, it gets each sentence with its evidence, and a response has the lowest score.
#   penalizes_new_terms: if true, `Claim.compute_term_penalty` lowers those scores, and a copied sentence scores 1.
#   can_read(text): false if `score_all` would give it None.
Judge = Callable[[str, str], Any]

SUPPORT_THRESHOLD = 0.5
_QUESTION_THRESHOLD = 0.05  # low, since a conversational question has words that no source entails
_DISQUALIFYING_PENALTY = 3.0  # nats; a T5 judge is almost never sure enough to outweigh it


class Response(NamedTuple):
    example: Example
    text: str


class ResponseScorer:
    """Applies `judge` to responses. It keeps every score, so that no pair is judged twice."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self._scores: dict[Pair, float | None] = {}

    def score_responses(self, responses: Sequence[Response], minimum: float = 0.0) -> list[float | None]:
        """Returns each attribution: 0 for an empty response or source, and None if the judge cannot read it.

        With `minimum`, judging a response stops once it cannot reach that, so a lower score is only an estimate.
        """
        if not getattr(self.judge, "scores_sentences", False):
            return self._score_pairs([(example.evidence_text, text) for example, text in responses])
        # The sentence that is likeliest to fail is last, and is judged first.
        pending = [sorted(extract_claims(*response), key=Claim.compute_term_penalty) for response in responses]
        scores: list[float | None] = [float(bool(claims)) for claims in pending]
        if minimum and getattr(self.judge, "penalizes_new_terms", False):
            scores = [float(bool(c) and c[-1].compute_term_penalty() < _DISQUALIFYING_PENALTY) for c in pending]
        while batch := [
            (index, claims.pop())
            for index, claims in enumerate(pending)
            for _ in range(min(len(claims), 1) if minimum else len(claims))
            if (scores[index] or 0) >= minimum
        ]:
            for (index, _), score in zip(batch, self._score_claims([claim for _, claim in batch]), strict=True):
                scores[index] = None if None in (score, scores[index]) else min(score, scores[index])  # type: ignore
        return scores

    def build_fields(self, responses: Sequence[Response], cite: bool) -> list[dict[str, Any]]:
        """Returns each response's `attribution` and, with `cite`, its `sentences`."""
        results: list[dict[str, Any]] = [{"attribution": score} for score in self.score_responses(responses)]
        claims = [extract_claims(*response) for response in responses if cite]
        scores = iter(self._score_claims([claim for group in claims for claim in group]))
        for (example, _), group, fields in zip(responses, claims, results, strict=False):
            fields["sentences"] = [_describe_sentence(example, claim, next(scores)) for claim in group]
        return results

    def check_questions(self, responses: Sequence[Response]) -> list[bool]:
        """Returns False for each response that the source may support, but not as an answer to the question.

        The question becomes part of the hypothesis. That is needed only if the source lacks one of its terms.
        """
        pairs = {}
        for index, (example, text) in enumerate(responses if getattr(self.judge, "scores_sentences", False) else ()):
            question = get_last_sentence(get_question(example))
            for claim in extract_claims(example, text)[:1]:
                if asks_for_fact(question) and get_terms(question) - claim.source.term_weights.keys():
                    pairs[index] = claim._replace(context=question).build_pair()
        scores = dict(zip(pairs, self._score_pairs(list(pairs.values())), strict=True))
        return [(score := scores.get(index)) is None or score >= _QUESTION_THRESHOLD for index in range(len(responses))]

    def _score_claims(self, claims: list[Claim]) -> list[float | None]:
        if not getattr(self.judge, "penalizes_new_terms", False):
            return self._score_pairs([claim.build_pair() for claim in claims])
        # A copy in a script that the judge cannot read stays unscored too, or such a file would average 1.
        can_read: Any = getattr(self.judge, "can_read", lambda text: True)
        is_copy = [claim.is_verbatim and can_read(claim.text) for claim in claims]
        pairs = [claim.build_pair() for claim, skip in zip(claims, is_copy, strict=True) if not skip]
        scores = iter(self._score_pairs(pairs))
        return [
            1.0 if skip else _lower_odds(next(scores), claim.compute_term_penalty())
            for claim, skip in zip(claims, is_copy, strict=True)
        ]

    def _score_pairs(self, pairs: list[Pair]) -> list[float | None]:
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self._scores and all(map(str.strip, pair))]
        score_all: Any = getattr(self.judge, "score_all", None)
        for pair, score in zip(new, score_all(new) if score_all else [self.judge(*p) for p in new], strict=True):
            if not (score is None and score_all) and not (hasattr(score, "__float__") and 0 <= score <= 1):
                name = identify_function(self.judge)
                raise KltsError(f"judge {name} gave {score!r} for {pair[1][:40]!r}, not a probability")
            self._scores[pair] = None if score is None else float(score)
        return [self._scores.get(pair, 0.0) for pair in pairs]


def verify_judge(judge: Judge) -> None:
    """Raises if `judge` cannot load or score, so that a caller can check it before it deletes anything."""
    ResponseScorer(judge).score_responses([Response(Example(source="A source."), "A response.")])


def _lower_odds(probability: float | None, nats: float) -> float | None:
    if not probability:
        return probability
    weight = probability * math.exp(-min(nats, 100))
    return weight / (weight + (1 - probability))


def _describe_sentence(example: Example, claim: Claim, attribution: float | None) -> dict[str, Any]:
    citation = None
    if (attribution or 0) >= SUPPORT_THRESHOLD and (span := claim.source.find_span(claim.text, claim.context)):
        citation = {"passage": span[0], "id": example.evidence[span[0]].id, "start": span[1], "end": span[2]}
    return {"start": claim.span[0], "end": claim.span[1], "attribution": attribution, "citation": citation}
