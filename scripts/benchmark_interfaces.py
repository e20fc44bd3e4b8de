"""Times each interface on real records, beside its roofline or its peer.

    python scripts/benchmark_interfaces.py FILE [--model M] [--parts start stream ...]

FILE needs a source and a reference in each record. The parts `start` and `file` need the `peers` extra.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from roofline import Hardware, count_prefill_multiplications, count_prefill_work, count_step_weights, measure_best_time

import klts
from klts.evaluation.diversity import compute_self_bleu4_scores
from klts.evaluation.grids import expand_grid
from klts.judging.claims import extract_claims
from klts.judging.model_judge import JUDGE_PROMPTS, ModelJudge
from klts.storage.files import format_json_line

KLTS = [sys.executable, "-m", "klts"]
# The usual way to run a file through transformers: batches of similar length, unguided.
TRANSFORMERS_SCRIPT = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
prompts = sorted((json.loads(line)["prompt"] for line in open(sys.argv[2])), key=lambda p: -len(tokenizer(p).input_ids))
for start in range(0, len(prompts), 16):
    batch = tokenizer(prompts[start : start + 16], return_tensors="pt", padding=True)
    print(tokenizer.batch_decode(model.generate(**batch, do_sample=True, top_k=0, top_p=0.95, max_new_tokens=64)))
"""


def time_process(command: list[Any], **env: str) -> tuple[float, float]:
    """Seconds from its start to its end, and its peak memory in GB."""
    quiet, start = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}, time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), env=os.environ | env, **quiet)
    peak = 0.0
    while not (wait_result := os.waitpid(child.pid, os.WNOHANG))[0]:
        # The kernel's own count of a child's peak starts from its parent's.
        status = Path(f"/proc/{child.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1e6 if "VmHWM" in status else peak
        time.sleep(0.01)
    if wait_result[1]:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, peak


class Parts:
    def __init__(self, model: str, file: Path, scratch: Path) -> None:
        self.model, self.scratch = model, scratch
        self.sampler, self.examples = klts.Sampler.from_pretrained(model), list(klts.read_examples(file))
        self.hardware = Hardware.measure(self.sampler.dtype)
        self.step_weights = count_step_weights(self.sampler.model)

    def write_records(self, name: str, records: list[dict[str, Any]]) -> Path:
        (self.scratch / name).write_text("".join(map(format_json_line, records)))
        return self.scratch / name

    def make_process_runners(
        self, examples: list[klts.Example], **env: str
    ) -> tuple[Callable[[], Any], Callable[[], Any]]:
        records_path = self.write_records("records.jsonl", [example.record() for example in examples])
        prompts_path = self.write_records("prompts.jsonl", [{"prompt": self.sampler.prompts(e).text} for e in examples])
        return (
            lambda: time_process([*KLTS, "generate", records_path, "--model", self.model], **env),
            lambda: time_process([sys.executable, "-c", TRANSFORMERS_SCRIPT, self.model, prompts_path]),
        )

    def time_start(self) -> str:
        seconds, peer_seconds = (
            min(run()[0] for _ in range(3)) for run in self.make_process_runners(self.examples[:1])
        )
        help_time = min(time_process([*KLTS, "--help"])[0] for _ in range(3))
        times = f"{seconds:.1f} s, transformers {peer_seconds:.1f} s"
        return f"one prompt from process start {times}; --help {help_time:.2f} s"

    def time_file(self) -> str:
        cold = {"JAX_ENABLE_COMPILATION_CACHE": "0"}
        (seconds, peak), (peer_seconds, _) = (run() for run in self.make_process_runners(self.examples, **cold))
        peer = f"transformers {peer_seconds:.0f} s ({peer_seconds / seconds:.2f}x)"
        return f"{len(self.examples)} records, compilation included, {seconds:.0f} s in {peak:.1f} GB, {peer}"

    def time_scale(self) -> str:
        def run(count: int) -> tuple[float, float]:
            records = [
                e.record() | {"source": f"{i} {e.source[:200]}"}
                for i, e in zip(range(count), itertools.cycle(self.examples))
            ]
            file = self.write_records("many.jsonl", records)
            return time_process([*KLTS, "generate", file, "--model", self.model, "--max-new-tokens", 8])

        _, (few, few_peak), (many, many_peak) = run(400), run(400), run(4000)
        return f"400 short records {few:.0f} s in {few_peak:.2f} GB, 4,000 {many:.0f} s in {many_peak:.2f} GB"

    def time_stream(self) -> str:
        example, length = self.examples[0], {"min_new_tokens": 64}

        def run(method: Any) -> list[klts.Sample]:
            self.sampler.clear_prefix_cache()
            return list(method(example, **length))

        unstreamed = measure_best_time(lambda: run(self.sampler.generate), 4)
        streamed = measure_best_time(lambda: run(self.sampler.stream), 3)
        roofline = self.hardware.estimate_seconds(
            count_prefill_work(self.sampler, [example]), 0
        ) + self.hardware.estimate_seconds(0, 64 * self.step_weights)
        return f"64 tokens streamed {streamed:.2f} s, unstreamed {unstreamed:.2f} s, roofline {roofline:.2f} s"

    def time_evaluate(self) -> str:
        claims = [claim for e in self.examples[:40] for claim in extract_claims(e, e.references[0])]
        judge, pairs = ModelJudge(self.sampler), [claim.build_pair() for claim in claims[:40]]
        prompts = [self.sampler.tokenizer.encode(JUDGE_PROMPTS["flan"].text.format(*pair)) for pair in pairs]
        work = sum(count_prefill_multiplications(self.sampler.model, len(ids)) for ids in prompts)
        judging = measure_best_time(lambda: judge.score_all(pairs), 2)
        texts = [self.sampler.tokenizer.encode(e.source_text[:2000]) for e in self.examples]
        samples = [texts[i % len(texts)][i // len(texts) * 7 :][:40] for i in range(3000)]
        bleu = measure_best_time(lambda: compute_self_bleu4_scores(samples), 2)
        roofline = self.hardware.estimate_seconds(work, 0)
        return f"judging 40 pairs {judging:.1f} s, roofline {roofline:.1f} s; self-BLEU4 of 3,000 samples {bleu:.2f} s"

    def time_sweep(self) -> str:
        examples, settings = self.examples[:8], [point.setting for point in expand_grid("paper", {})]
        results: dict[str, list[list[int]]] = {}

        def run_together() -> None:
            windows = self.sampler.generate_windows(examples, settings, klts.Options())
            results["together"] = [sample.token_ids for window in windows for sample in window]

        def run_separately(chosen: list[klts.Setting]) -> None:
            runs = [self.sampler.generate(examples, **vars(setting)) for setting in chosen]
            results["apart"] = [sample.token_ids for samples in zip(*runs, strict=True) for sample in samples]

        run_separately([settings[0], settings[-2]])  # compiles
        one, sixty = measure_best_time(run_together, 2), measure_best_time(lambda: run_separately(settings), 1)
        same = sum(a == b for a, b in zip(*results.values(), strict=True))
        tokens = sum(map(len, results["together"]))
        roofline = self.hardware.estimate_seconds(
            count_prefill_work(self.sampler, examples) + tokens * self.step_weights * 80 / 60, 0
        )
        times = f"{one:.1f} s, roofline {roofline:.1f} s, as 60 calls {sixty:.1f} s ({sixty / one:.1f}x)"
        return f"the paper's grid on 8 records {times}; {same} of 480 samples equal"

    def time_finetune(self) -> str:
        examples, times = self.examples[:8], []
        recipe = {"validation": examples[:1], "steps": 4, "accumulate": 2, "source_dropout": 0.0}
        klts.finetune(
            self.model,
            examples,
            self.scratch / "tuned",
            progress=lambda *_: times.append(time.perf_counter()),
            **recipe,
        )
        targets = sum(len(self.sampler.tokenizer.encode(e.references[0])) for e in examples)
        roofline = self.hardware.estimate_seconds(
            3 * (count_prefill_work(self.sampler, examples, 1) + targets * self.step_weights), 0
        )
        return f"a step of 8 records {np.diff(times).min():.1f} s, roofline {roofline:.1f} s"


PARTS = {"start": Parts.time_start, "file": Parts.time_file, "scale": Parts.time_scale, "stream": Parts.time_stream}
PARTS |= {"evaluate": Parts.time_evaluate, "sweep": Parts.time_sweep, "finetune": Parts.time_finetune}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        parts = Parts(args.model, args.file, Path(directory))
        for name in args.parts:
            print(f"{name}: {PARTS[name](parts)}", flush=True)
