"""Times klts beside transformers on real records, one at a time and with natural stopping.

    python scripts/benchmark_real_text.py FILE [FILE ...] --model MODEL RECORD_COUNT [--model ...]

A figure is the time of all calls, prefill included, over their generated tokens, within klts's default limit. So it
depends on each system's response lengths, and one row holds transformers to those of guided klts. A call that
compiled is repeated, and no call reuses an earlier one's prefill.
The roofline is for guided klts's samples: their prefill's matrix products, and one read of the weights per token.
"""

import argparse
import collections
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peers
import transformers
from roofline import Hardware, count_compilations, count_prefill_work, count_step_weights
from workloads import TOP_P

import klts

GUIDED = "klts, guided"

Timing = tuple[float, int]  # seconds, and generated tokens


def time_call(run: Callable[[], int]) -> Timing:
    while True:
        compilation_count, start = count_compilations(), time.perf_counter()
        token_count = run()
        if count_compilations() == compilation_count:
            return time.perf_counter() - start, token_count


def time_systems(sampler: klts.Sampler, peer_model: Any, example: klts.Example) -> Iterator[tuple[str, Timing]]:
    samples: list[klts.Sample] = []

    def run_klts(**keywords: Any) -> int:
        sampler.clear_prefix_cache()
        samples.extend(sampler.generate(example, top_p=TOP_P, **keywords))
        return len(samples[-1].token_ids)

    yield GUIDED, time_call(run_klts)
    yield "klts, guided, no speculation", time_call(functools.partial(run_klts, speculative_tokens=0))
    limit, length = samples[0].settings["max_new_tokens"], len(samples[0].token_ids)
    run_peer = functools.partial(peers.generate_from_ids, peer_model, sampler.prompts(example).ids, sampler.end_ids)
    for name, keywords in {
        "transformers, unguided": {"max_new_tokens": limit},
        "transformers, unguided, prompt lookup": {"max_new_tokens": limit, "prompt_lookup_num_tokens": 3},
        "transformers, unguided, at klts's lengths": {"min_new_tokens": length, "max_new_tokens": length},
    }.items():
        yield name, time_call(functools.partial(run_peer, **keywords))


def measure_file(sampler: klts.Sampler, peer_model: Any, examples: list[klts.Example]) -> dict[str, Timing]:
    timings: dict[str, list[Timing]] = collections.defaultdict(list)
    step_weights = count_step_weights(sampler.model)
    for example in examples:
        for name, timing in time_systems(sampler, peer_model, example):
            timings[name].append(timing)
        # The rates of a shared host drift, so they are measured beside each record.
        hardware, token_count = Hardware.measure(sampler.dtype), timings[GUIDED][-1][1]
        prefill_seconds = hardware.estimate_seconds(count_prefill_work(sampler, [example]), 0)
        decode_seconds = hardware.estimate_seconds(0, token_count * step_weights)
        timings["roofline, guided"].append((prefill_seconds + decode_seconds, token_count))
        timings["its prefill alone"].append((prefill_seconds, token_count))
        calls = ", ".join(f"{seconds:.2f} s for {count}" for *_, (seconds, count) in timings.values())
        print(
            f"{hardware.flops / 1e9:.0f} GFLOP/s, {hardware.bytes_per_second / 1e9:.0f} GB/s: {calls}", file=sys.stderr
        )
    return {name: (sum(s for s, _ in calls), sum(n for _, n in calls)) for name, calls in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", nargs=2, action="append", required=True, metavar=("MODEL", "RECORD_COUNT"))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    columns: dict[str, dict[str, Timing]] = {}
    for model, record_count in args.model:
        sampler = klts.Sampler.from_pretrained(model)
        device = "cpu" if sampler.backend.uses_host_memory else "cuda"
        peer_model, _ = peers.load_transformers(sampler.files.directory, sampler.dtype.name, device)
        for file in args.files:
            examples = list(klts.read_examples(file, limit=int(record_count)))
            columns[f"{Path(model).name}, {file.stem}"] = measure_file(sampler, peer_model, examples)

    print(f"| Milliseconds per token (tokens) | {' | '.join(columns)} | Time over guided klts |")
    print(f"|{'---|' * (len(columns) + 2)}")
    costs = [{name: 1000 * seconds / count for name, (seconds, count) in c.items()} for c in columns.values()]
    for name in costs[0]:
        cells = (f"{cost[name]:.0f} ({column[name][1]})" for cost, column in zip(costs, columns.values(), strict=True))
        ratio = statistics.geometric_mean(cost[name] / cost[GUIDED] for cost in costs)
        print(f"| {name} | {' | '.join(cells)} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
