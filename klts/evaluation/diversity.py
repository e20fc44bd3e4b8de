"""How much samples differ from one another."""

import bisect
import collections
import math
import random
from collections.abc import Hashable, Sequence

TokenSequence = Sequence[Hashable]
MAX_HYPOTHESES = 1000


def compute_self_bleu4_scores(samples: Sequence[TokenSequence], seed: int = 0) -> dict[int, float]:
    """Returns each sample's BLEU-4 against all others (Holtzman et al. 2019) by index, for at most a seeded 1,000.

    Uniform weights, and NLTK's smoothing method 1. BLEU clips an n-gram's count at its highest count in
    any reference, which is the highest of all samples or, for the sample that has that, the second highest.
    So two numbers per n-gram stand for all the references, and the time is linear.
    """
    if len(samples) < 2:
        return {}
    chosen = sorted(random.Random(seed).sample(range(len(samples)), min(len(samples), MAX_HYPOTHESES)))
    log_precision, unmatched = dict.fromkeys(chosen, 0.0), set()
    for n in range(1, 5):
        counts = [collections.Counter(zip(*(s[i:] for i in range(n)), strict=False)) for s in samples]
        two_highest = {gram: (0, 0) for i in chosen for gram in counts[i]}
        for counted in counts:
            for gram in counted.keys() & two_highest.keys():
                first, second = two_highest[gram]
                two_highest[gram] = max(first, counted[gram]), max(second, min(first, counted[gram]))
        for i in chosen:
            # min(own, highest) is own, unless own is the highest, and then the second highest decides.
            matches = sum(min(count, two_highest[gram][1]) for gram, count in counts[i].items())
            log_precision[i] += math.log((matches or 0.1) / max(counts[i].total(), 1)) / 4
            if n == 1 and not matches:
                unmatched.add(i)
    lengths = sorted(map(len, samples))
    return {
        i: 0.0 if i in unmatched else math.exp(log_precision[i]) * _compute_brevity_penalty(len(samples[i]), lengths)
        for i in chosen
    }


def _compute_brevity_penalty(length: int, lengths: list[int]) -> float:
    """Against the closest length of another sample, the shorter one in a tie."""
    own = bisect.bisect_left(lengths, length)
    neighbours = lengths[max(own - 1, 0) : own] + lengths[own + 1 : own + 2]
    closest = min(neighbours, key=lambda other: abs(other - length))
    return min(1.0, math.exp(1 - closest / length))
