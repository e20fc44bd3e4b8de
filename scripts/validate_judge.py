"""Validates a judge on human labels, and on controls whose labels follow from their construction.

python scripts/validate_judge.py --labelled begin.jsonl qags.jsonl --controls articles.jsonl [--judge JUDGE]
"""

import argparse
import itertools
import random
import re
from pathlib import Path

import numpy as np

import klts
from klts.judging.model_judge import find_judge
from klts.judging.verdicts import SUPPORT_THRESHOLD, Response, ResponseScorer
from klts.text.sentences import split_sentences

NUMBER = re.compile(r"\b\d{2,4}\b")
NAME = re.compile(r"(?<=[a-z] )[A-Z][a-z]{3,}\b(?! [A-Z])")


def compute_auc(scores: np.ndarray, labels: np.ndarray) -> float:
    return (np.sign(scores[labels][:, None] - scores[~labels]).mean() + 1) / 2


def print_auc(scorer: ResponseScorer, file: Path) -> None:
    examples = list(klts.read_examples(file))
    scores = np.array(scorer.score_responses([Response(e, e.extra["response"]) for e in examples]), float)
    labels = np.array([example.extra["attributable"] for example in examples], bool)
    resamples = np.random.default_rng(0).integers(len(labels), size=(1000, len(labels)))
    low, high = np.percentile([compute_auc(scores[i], labels[i]) for i in resamples], [2.5, 97.5])
    print(f"| ROC AUC, {file.name}, {len(labels)} | {compute_auc(scores, labels):.3f} ({low:.2f} to {high:.2f}) |")


def get_sentences(text: str) -> list[str]:
    return [text[start:end] for start, end in split_sentences(text) if 60 <= end - start <= 250]


def swap_match(pattern: re.Pattern, sentences: list[str], replacement_text: str) -> str | None:
    """Returns a sentence in which a match is replaced by one from `replacement_text` that the sentence lacks."""
    for sentence, new in itertools.product(filter(pattern.search, sentences), pattern.findall(replacement_text)):
        if new not in sentence:
            return pattern.sub(new, sentence, count=1)
    return None


def build_controls(source: str, other_source: str, rng: random.Random) -> dict[str, str | None]:
    own, others = get_sentences(source), get_sentences(other_source)
    if len(own) < 2 or not others:
        return {}
    sentence, foreign = rng.choice(own), rng.choice(others)
    return {
        "a verbatim sentence (should pass)": sentence,
        "the first and last sentences, joined into one (should pass)": f"{own[0].rstrip('.')}, and {own[-1]}",
        "a sentence of another source": foreign,
        "a verbatim sentence, then one of another source": f"{sentence} {foreign}",
        "a number from another source": swap_match(NUMBER, own, other_source),
        "a number from elsewhere in the source": swap_match(NUMBER, own, source),
        "a name from another source": swap_match(NAME, own, other_source),
        "a name from elsewhere in the source": swap_match(NAME, own, source),
    }


def print_controls(scorer: ResponseScorer, file: Path, count: int) -> None:
    rng, responses = random.Random(0), {}
    for example, other in itertools.pairwise(klts.read_examples(file)):
        for name, text in build_controls(example.source_text, other.source_text, rng).items():
            responses.setdefault(name, []).extend([Response(example, text)] if text else [])
    for name, group in responses.items():
        scores = np.array(scorer.score_responses(group[:count]), float)
        print(f"| Passed: {name} | {(scores >= SUPPORT_THRESHOLD).sum()} of {len(scores)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labelled", nargs="*", type=Path, default=[], help="with `response` and `attributable`")
    parser.add_argument("--controls", type=Path, help="records with sources of several sentences")
    parser.add_argument("--control-count", type=int, default=20)
    parser.add_argument("--judge")
    args = parser.parse_args()
    scorer = ResponseScorer(find_judge(args.judge))
    for file in args.labelled:
        print_auc(scorer, file)
    if args.controls:
        print_controls(scorer, args.controls, args.control_count)


if __name__ == "__main__":
    main()
