"""Sampling without replacement: a new candidate follows an earlier one's prefix, and then takes an untried token."""

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from klts.engine.sequence import MAX_EXCLUDED_TOKENS, Branch
from klts.outputs import Sample
from klts.text.word_splitting import split_words

_MIN_UNTRIED_PROBABILITY = 0.1  # with less, the next token is seldom grammatical
_PREFIX_EXPONENT = 0.3  # on the probability of the prefix's least likely token


class CandidatePath(NamedTuple):
    """An earlier candidate."""

    sample: Sample
    max_prefix_characters: int  # no response with a longer prefix of this one can be accepted
    weight: float  # multiplies the score of its prefixes


@dataclasses.dataclass(eq=False)
class _Node:
    """A prefix of at least one path."""

    probability: float = 1.0  # of its last token, with the source and at temperature 1
    children: dict[int, "_Node"] = dataclasses.field(default_factory=lambda: collections.defaultdict(_Node))


def choose_branches(paths: Sequence[CandidatePath], count: int) -> list[Branch]:
    """Returns up to `count` branches, best first. None can repeat a path or another branch.

    A prefix scores the probability of its untried tokens times the fraction of the response that follows it, since
    only that part can differ. An unlikely token in the prefix lowers the score.
    """
    root = _Node()
    for path in paths:
        node = root
        for token, log_prob in zip(path.sample.token_ids, path.sample.log_prob, strict=True):
            node = node.children[token]
            node.probability = math.exp(log_prob)
    best: dict[_Node, tuple[float, CandidatePath, int]] = {}
    for path in paths:
        for node, length, score in _score_prefixes(root, path):
            if node not in best or score > best[node][0]:
                best[node] = score, path, length
    chosen = heapq.nlargest(count, best.items(), key=lambda item: item[1][0])
    return [Branch(tuple(path.sample.token_ids[:length]), tuple(node.children)) for node, (_, path, length) in chosen]


def _score_prefixes(root: _Node, path: CandidatePath) -> Iterator[tuple[_Node, int, float]]:
    """Yields the node, the token count and the score of each valid prefix that ends between two words."""
    node, text, min_probability, token_count = root, "", 1.0, len(path.sample.token_ids)
    for length, (token, token_text) in enumerate(zip(path.sample.token_ids, path.sample.tokens, strict=True)):
        if len(text.strip()) > path.max_prefix_characters:
            return
        untried = 1 - math.fsum(child.probability for child in node.children.values())
        is_open = untried >= _MIN_UNTRIED_PROBABILITY and len(node.children) <= MAX_EXCLUDED_TOKENS
        if is_open and not _is_inside_word(path.sample.tokens, length):
            yield node, length, path.weight * untried * (1 - length / token_count) * min_probability**_PREFIX_EXPONENT
        node, text = node.children[token], text + token_text
        min_probability = min(min_probability, node.probability)


def _is_inside_word(tokens: list[str], index: int) -> bool:
    """Whether `tokens[index]` continues a word. A character of several tokens is the text of the last of them."""
    if index == 0 or not tokens[index - 1]:
        return index > 0
    pair = tokens[index - 1][-1] + next(filter(None, tokens[index:]), "")[:1]
    return [len(word) for word in split_words(pair)] == [2]
