"""The candidates of one record: which to judge, which to accept, and how to draw the next ones. No model runs here."""

import collections
import dataclasses
from typing import NamedTuple

from klts.config import Setting
from klts.engine.sequence import Branch
from klts.judging.relevance import assess_relevance, is_duplicate
from klts.judging.verdicts import SUPPORT_THRESHOLD
from klts.outputs import Sample
from klts.selection.prefix_tree import CandidatePath, choose_branches
from klts.text.sentences import is_fragment, split_sentences
from klts.text.word_splitting import split_words


class Level(NamedTuple):
    sigma_factor: float = 1
    temperature_factor: float = 1
    favors_source: bool = False


# From the level that invents least to the one that repeats least. Above a temperature of 1.2, grammar suffers.
LEVELS = (Level(0.5, 0.8, True), Level(0.5, 1, True), Level(), Level(3), Level(3, 1.2))
_MIN_FIRST_ROUND_SIZE, _MIN_ROUND_SIZE = 4, 2  # agreement needs several candidates
_REJECTED_PATH_WEIGHT = 0.4  # a branch of a rejected candidate is less often accepted
_MAX_LOG_PROB_GAP = 1.0  # nats per token below the likeliest candidate; such text is rarely well formed
_CONFIDENT_ATTRIBUTION = 0.7  # an accepted candidate under this is often wrong, so a better one is sought
_CONFIDENT_PRIORITY_FRACTION = 0.8  # of the best accepted one's; under this, it is often only a part of that one
_EXPECTED_ATTRIBUTION = 0.85  # of an unjudged candidate, so that it displaces a weakly supported one
_INVENTIONS = ("unsupported", "unlikely", "off_topic")
_REJECTION_ORDER = ("duplicate", "off_topic", "unlikely", "repetitive", "unscored", "unsupported", "incomplete")


class Round(NamedTuple):
    setting: Setting
    favors_source: bool
    branches: dict[int, Branch]  # by candidate index


@dataclasses.dataclass(eq=False)
class Candidate:
    sample: Sample
    drawn_sample: Sample  # `sample` before it was shortened to whole sentences
    first_defect_offset: int  # of an unknown token or an invented name or number, or else the response's length
    is_repetitive: bool = False
    has_unknown_token: bool = False  # for a character that the vocabulary lacks
    is_judged: bool = False
    attribution: float | None = None
    fits_question: bool = True  # false if the judge finds that the source says nothing on the question
    priority: float = 0.0
    rejection: str | None = None

    def __post_init__(self) -> None:
        self.words, self.sentences = split_words(self.sample.response), split_sentences(self.sample.response)
        self.mean_log_prob = sum(self.sample.log_prob) / max(len(self.sample.log_prob), 1)

    @property
    def quality(self) -> float:
        return self.priority + ((self.attribution or 0) if self.is_judged else _EXPECTED_ATTRIBUTION)

    @property
    def is_complete(self) -> bool:
        has_ended = self.sample.finish_reason in ("eos", "stop")
        return has_ended and bool(self.sentences) and not (self.has_unknown_token or is_fragment(self.sample.response))


class CandidatePool:
    """Seeks `target_count` accepted responses among at most `max_candidates`, starting at `setting`."""

    def __init__(self, setting: Setting, question: str, target_count: int, max_candidates: int) -> None:
        self.candidates: list[Candidate] = []
        self.accepted: list[Candidate] = []
        self._off_topic: set[Candidate] = set()
        self._setting, self._question = setting, question
        self._target_count, self._max_candidates = target_count, max_candidates
        # An answer of lower confidence is usually right, but a summary seldom is.
        self._min_attribution = SUPPORT_THRESHOLD if question else _CONFIDENT_ATTRIBUTION
        self._level, self._round_start = LEVELS.index(Level()), 0

    def plan_first_round(self) -> Round:
        count = min(max(self._target_count, _MIN_FIRST_ROUND_SIZE), self._max_candidates)
        return Round(self._setting, favors_source=False, branches=dict.fromkeys(range(count), Branch()))

    def plan_next_round(self) -> Round | None:
        """Returns None once enough are accepted, or no candidate is left to draw."""
        start = len(self.candidates)
        if len(self.accepted) == self._target_count and all(map(self._is_confident, self.accepted)):
            return None
        count = min(max(self._target_count, _MIN_ROUND_SIZE), self._max_candidates - start)
        if not count or not (branches := choose_branches(list(map(self._build_path, self.candidates)), count)):
            return None
        self._level = min(max(self._level + self._choose_direction(), 0), len(LEVELS) - 1)
        self._round_start, level = start, LEVELS[self._level]
        sigma, temperature = self._setting.sigma or 1, self._setting.temperature
        setting = dataclasses.replace(
            self._setting, sigma=level.sigma_factor * sigma, temperature=level.temperature_factor * temperature
        )
        return Round(setting, level.favors_source, dict(enumerate(branches, start)))

    def add(self, candidates: list[Candidate]) -> None:
        self.candidates += candidates
        relevances = assess_relevance(self._question, [c.sample.response for c in self.candidates])
        for candidate, relevance in zip(self.candidates, relevances, strict=True):
            candidate.priority = relevance.priority
        self._off_topic = {c for c, r in zip(self.candidates, relevances, strict=True) if not r.is_on_topic}

    def update_accepted(self) -> list[Candidate]:
        """Accepts candidates by quality, assuming that unjudged ones pass. Returns those that are to be judged."""
        self.accepted = []
        min_log_prob = max((c.mean_log_prob for c in self.candidates if c.is_complete), default=0) - _MAX_LOG_PROB_GAP
        for candidate in sorted(self.candidates, key=lambda c: -c.quality):
            candidate.rejection = self._find_rejection(candidate, min_log_prob)
            if candidate.rejection is None and len(self.accepted) < self._target_count:
                self.accepted.append(candidate)
        return [candidate for candidate in self.accepted if not candidate.is_judged]

    def get_results(self) -> list[Candidate]:
        """Returns the accepted candidates, best first, and then the best rejected ones, with distinct texts first."""
        results = list(self.accepted)
        rejected = [candidate for candidate in self.candidates if candidate.rejection]
        rejected.sort(key=lambda c: (_REJECTION_ORDER.index(c.rejection), -(c.attribution or 0), -c.priority))
        while len(results) < self._target_count:
            distinct = (c for c in rejected if all(c.words != result.words for result in results))
            rejected.remove(candidate := next(distinct, rejected[0]))
            results.append(candidate)
        return results

    def _is_confident(self, candidate: Candidate) -> bool:
        min_priority = _CONFIDENT_PRIORITY_FRACTION * max(accepted.priority for accepted in self.accepted)
        return (candidate.attribution or 0) >= _CONFIDENT_ATTRIBUTION and candidate.priority >= min_priority

    def _is_off_topic(self, candidate: Candidate) -> bool:
        return candidate in self._off_topic or not candidate.fits_question

    def _build_path(self, candidate: Candidate) -> CandidatePath:
        length = candidate.first_defect_offset
        if self._is_off_topic(candidate):  # its branches would agree with it
            length = 0
        elif candidate.rejection == "unsupported":  # the first sentence may be the one that failed
            length = min(length, candidate.sentences[0][1])
        weight = 1 if candidate.rejection in (None, "duplicate") else _REJECTED_PATH_WEIGHT
        return CandidatePath(candidate.drawn_sample, length, weight)

    def _find_rejection(self, candidate: Candidate, min_log_prob: float) -> str | None:
        reasons = {
            "incomplete": not candidate.is_complete,
            "unscored": candidate.is_judged and candidate.attribution is None,
            "unsupported": candidate.is_judged and (candidate.attribution or 0) < self._min_attribution,
            "off_topic": self._is_off_topic(candidate),
            "repetitive": candidate.is_repetitive,
            "unlikely": candidate.mean_log_prob < min_log_prob,
            "duplicate": is_duplicate(candidate.words, [accepted.words for accepted in self.accepted]),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _choose_direction(self) -> int:
        """Returns 1 if most of the last round's failures repeated an earlier candidate, and -1 if most invented."""
        counts: collections.Counter = collections.Counter()
        for index, candidate in list(enumerate(self.candidates))[self._round_start :]:
            is_repeat = is_duplicate(candidate.words, [earlier.words for earlier in self.candidates[:index]])
            counts["repeat" if is_repeat and candidate.rejection not in _INVENTIONS else candidate.rejection] += 1
        invented_count = sum(counts[rejection] for rejection in _INVENTIONS)
        return (counts["repeat"] > invented_count) - (invented_count > counts["repeat"])
