"""Counts the usable answers out of four, for selection and for plain top-p, by a judge of another model family.

    python scripts/usable_answers.py records.jsonl DIRECTORY --limit 24 [--model MODEL] [--plain]

DIRECTORY gets each system's samples, which a later run on the same file reuses or extends, and which
`blind_reading.py` reads.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

from deberta_judge import judge
from usable_table import BASELINES, SAMPLE_COUNT, Metrics, compute_metrics, print_usable_table

import klts
from klts.defaults import DEFAULT_MODEL
from klts.evaluation.usable import ScoredResponse
from klts.judging.verdicts import Response, ResponseScorer

SYSTEMS: dict[str, dict[str, Any]] = {"select": {"select": True}, **BASELINES}
PLAIN_SYSTEMS = {"select, plain top-p 0.95": {"select": True, "guide": "baseline"}}


def generate(sampler: klts.Sampler, examples: list[klts.Example], path: Path, **keywords: Any) -> dict[str, Any]:
    """Returns the records of `examples`, and the mean seconds per example of all that `path` stores."""
    run: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"seconds": 0, "records": []}
    stored_count, start = len(run["records"]) // SAMPLE_COUNT, time.perf_counter()
    if missing := examples[stored_count:]:
        sampler.clear_prefix_cache()
        run["records"] += [s.record() for s in sampler.generate(missing, num_samples=SAMPLE_COUNT, **keywords)]
        run["seconds"] = (run["seconds"] * stored_count + time.perf_counter() - start) / len(examples)
        path.write_text(json.dumps(run))
    return run | {"records": run["records"][: SAMPLE_COUNT * len(examples)]}


def measure(records: list[dict[str, Any]], scorer: ResponseScorer) -> Metrics:
    """A response that is off topic or rejected cannot be usable, so it is not judged."""
    examples = list(map(klts.Example.from_record, records))
    unjudged = [ScoredResponse.create(example, 1.0) for example in examples]
    texts = [r.text if r.is_supported and r.matches_reference else "" for r in unjudged]
    return compute_metrics(records, scorer.score_responses(list(map(Response, examples, texts)), minimum=0.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-new-tokens", type=int)
    parser.add_argument("--plain", action="store_true", help="also select among plain top-p samples")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    examples = list(itertools.islice(klts.read_examples(args.file), args.limit))
    sampler, scorer = klts.Sampler.from_pretrained(args.model, lazy=True), ResponseScorer(judge)
    runs = {
        name: generate(sampler, examples, args.directory / f"{name}.json", max_new_tokens=args.max_new_tokens, **values)
        for name, values in (SYSTEMS | PLAIN_SYSTEMS if args.plain else SYSTEMS).items()
    }
    metrics = {name: measure(run["records"], scorer) for name, run in runs.items()}
    columns = {"Seconds per record": {name: f"{run['seconds']:.1f}" for name, run in runs.items()}}
    print_usable_table(len(examples), metrics, columns)


if __name__ == "__main__":
    main()
