"""Measures what a long-lived `Sampler` compiles and retains, and what a high `max_new_tokens` costs.

    python scripts/long_lived_sampler.py FILE [--model M] [--parts compilations limit]

FILE needs a source and a query in each record, and short answers. Mappings are read from /proc, so this needs Linux.
"""

import argparse
import functools
import random
import time
from pathlib import Path

import psutil
from roofline import count_compilations, measure_best_time

import klts

WARMUP_CALLS = 150


def measure_compilations(sampler: klts.Sampler, examples: list[klts.Example], args: argparse.Namespace) -> None:
    """Calls `generate` with 1 to 16 records, each cut to a random length, and 1 to 4 samples."""
    rng, compiling_calls, start = random.Random(args.seed), 0, time.perf_counter()
    for call in range(1, WARMUP_CALLS + args.calls + 1):
        chosen = rng.sample(examples, rng.randint(1, 16))
        records = [e.record() | {"source": e.source_text[: rng.randint(40, args.max_characters)]} for e in chosen]
        compilation_count = count_compilations()
        sampler.generate(records, num_samples=rng.randint(1, 4), max_new_tokens=args.max_new_tokens, seed=call)
        compiling_calls += count_compilations() > compilation_count
        if call >= WARMUP_CALLS and (call - WARMUP_CALLS) % 200 == 0:
            resident = psutil.Process().memory_info().rss / 1e9
            mapping_count = len(Path("/proc/self/maps").read_text().splitlines())
            usage = f"{resident:.2f} GB, {mapping_count} mappings, {time.perf_counter() - start:.0f} s"
            print(f"after {call} calls: {compiling_calls} compiled, {usage}", flush=True)


def measure_limit(sampler: klts.Sampler, examples: list[klts.Example], args: argparse.Namespace) -> None:
    runs = [functools.partial(sampler.generate, examples[:16], temperature=0.3, max_new_tokens=n) for n in (64, 2048)]
    longest = [max(len(sample.token_ids) for sample in run()) for run in runs]
    low, high = map(min, zip(*([measure_best_time(run, 1) for run in runs] for _ in range(5)), strict=True))
    print(f"max_new_tokens=64 {low:.2f} s, 2048 {high:.2f} s ({high / low:.2f}x); longest responses {longest}")


PARTS = {"limit": measure_limit, "compilations": measure_compilations}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--calls", type=int, default=1000, help=f"after the first {WARMUP_CALLS}")
    parser.add_argument("--max-characters", type=int, default=1500)
    parser.add_argument("--max-new-tokens", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    loaded = klts.Sampler.from_pretrained(arguments.model), list(klts.read_examples(arguments.file))
    for part in arguments.parts:
        PARTS[part](*loaded, arguments)
