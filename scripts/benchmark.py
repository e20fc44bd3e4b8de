"""Times klts beside its peers in one run, text in and text out, on the four workloads.

    python scripts/benchmark.py google/flan-t5-small
    python scripts/benchmark.py random:flan-t5-xl      # random weights; also random:llama-1b and random:llama-8b

Needs torch. CTranslate2 and T5X are included when they are installed. On a GPU everything runs there, in bfloat16.
"""

import argparse
import functools
import importlib.util
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peers need the GPU too

import jax
import peers
import transformers
from random_models import write_random_model
from roofline import Hardware, count_step_weights, estimate_roofline, measure_best_time
from workloads import SIGMA, TOP_P, WORKLOADS, Workload, make_records

import klts

Runner = Callable[[], Any]
RunnerFactory = Callable[[peers.Records, Workload], Runner]
GUIDED = "klts, guided"
PEERS = ["transformers", "ctranslate2", "t5x"]


def make_klts_runner(sampler: klts.Sampler, records: peers.Records, workload: Workload, **keywords: Any) -> Runner:
    lengths = {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}

    def run() -> klts.Samples:
        sampler.clear_prefix_cache()
        return sampler.generate(records, top_p=TOP_P, num_samples=workload.samples, **lengths, **keywords)

    return run


def create_systems(sampler: klts.Sampler, scratch: Path, peer_names: list[str]) -> dict[str, RunnerFactory]:
    directory, dtype = sampler.files.directory, sampler.dtype.name
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    factories: dict[str, RunnerFactory] = {
        GUIDED: functools.partial(make_klts_runner, sampler, sigma=SIGMA),
        "klts, guided, no speculation": functools.partial(make_klts_runner, sampler, sigma=SIGMA, speculative_tokens=0),
        "klts, unguided": functools.partial(make_klts_runner, sampler, sigma=math.inf),
    }
    if "transformers" in peer_names:
        run = functools.partial(peers.make_transformers_runner, peers.load_transformers(directory, dtype, device))
        factories["transformers, unguided"] = functools.partial(run, guided=False)
        factories["transformers, guided"] = functools.partial(run, guided=True)
        if device == "cuda":  # with a static cache, transformers compiles its step: here for each shape anew
            static = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(dynamic=False)}
            factories["transformers, unguided, compiled"] = functools.partial(run, guided=False, **static)
    for kind in (dtype, "int8") if "ctranslate2" in peer_names else ():
        engine = peers.load_ctranslate2(directory, scratch, sampler.model.is_encoder_decoder, kind, device)
        factories[f"CTranslate2 {kind}, unguided"] = functools.partial(
            peers.make_ctranslate2_runner, engine, sampler.tokenizer.inner
        )
    return factories


def time_systems(runners: dict[str, Runner], repeats: int, is_first: bool) -> dict[str, float]:
    """Returns the best of `repeats` times. Runs are interleaved, so that drift affects all systems equally."""
    for name, run in runners.items():
        # Every system is warmed up at the start, and one that compiles is again for each new shape.
        if is_first or any(word in name for word in ("klts", "T5X", "compiled")):
            run()
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(repeats):
        for name, run in runners.items():
            time.sleep(0.1)  # lets the last system's threads stop spinning
            times[name].append(measure_best_time(run, 1))
    return {name: min(seconds) for name, seconds in times.items()}


def describe_decode_step(sampler: klts.Sampler, hardware: Hardware) -> str:
    """For one guided sequence without speculation. A step's time is the difference between two lengths."""
    workloads = [WORKLOADS["one"]._replace(new_tokens=count) for count in (33, 64)]  # one compiled shape
    records = make_records(workloads[0], sampler.tokenizer.inner)
    runners = [make_klts_runner(sampler, records, w, sigma=SIGMA, speculative_tokens=0) for w in workloads]
    first_call = measure_best_time(runners[0], 1)
    short, long = (measure_best_time(run, 4) for run in runners)
    seconds = (long - short) / (workloads[1].new_tokens - workloads[0].new_tokens)
    fraction = hardware.estimate_seconds(0, count_step_weights(sampler.model)) / seconds
    step = f"{1000 * seconds:.2f} ms, which reads the weights at {fraction:.0%} of the memory bandwidth"
    return f"The first call took {first_call - short:.1f} s more than later ones. A guided step takes {step}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="google/flan-t5-small")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--peers", nargs="*", default=list(filter(importlib.util.find_spec, PEERS)), choices=PEERS)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()

    with tempfile.TemporaryDirectory() as scratch:
        kind, _, shape = args.model.partition("random:")
        sampler = klts.Sampler.from_pretrained(kind or write_random_model(shape, Path(scratch, "model")))
        factories, hardware = create_systems(sampler, Path(scratch), args.peers), Hardware.measure(sampler.dtype)
        step_report, columns = describe_decode_step(sampler, hardware), []
        for name in args.workloads:
            workload = WORKLOADS[name]
            records = make_records(workload, sampler.tokenizer.inner)
            runners = {system: make(records, workload) for system, make in factories.items()}
            if "t5x" in args.peers and sampler.model.is_encoder_decoder:
                from peers_t5x import make_t5x_runners

                runners |= make_t5x_runners(str(sampler.files.directory), workload)
            times = time_systems(runners, args.repeats, is_first=not columns)
            columns.append(times | {"roofline, guided": estimate_roofline(sampler.model, workload, hardware)})

    rates = f"{hardware.flops / 1e9:.0f} GFLOP/s, {hardware.bytes_per_second / 1e9:.0f} GB/s"
    print(f"{args.model}, {sampler.dtype.name}, {jax.devices()[0].device_kind}, {rates}\n{step_report}\n")
    print(f"| Seconds | {' | '.join(args.workloads)} | Against guided klts |\n|{'---|' * (len(columns) + 2)}")
    digits = 2 if sampler.backend.uses_host_memory else 3
    for system in columns[0]:
        ratio = statistics.geometric_mean(column[system] / column[GUIDED] for column in columns)
        print(f"| {system} | {' | '.join(f'{column[system]:.{digits}f}' for column in columns)} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
