"""The four benchmark workloads, and prompts of exactly their lengths."""

import random
from typing import Any, NamedTuple


class Workload(NamedTuple):
    prompts: int
    samples: int
    with_source: int  # input tokens, special ones included
    without_source: int
    new_tokens: int


WORKLOADS = {
    "one": Workload(1, 1, 256, 32, 32),
    "qa": Workload(16, 1, 256, 32, 32),
    "summ": Workload(8, 1, 512, 8, 64),
    "multi": Workload(4, 8, 512, 8, 64),
}
TOP_P = 0.95
SIGMA = 1.0


def make_records(workload: Workload, tokenizer: Any, seed: int = 0) -> list[dict[str, str]]:
    """klts records of random words. No two prompts are alike, so that none can be shared."""
    rng = random.Random(seed)
    candidates = sorted({tokenizer.decode([i]).strip() for i in range(300, 3000)})
    words = [w for w in candidates if w.isalnum() and len(tokenizer.tokenize(f" {w} {w}")) == 2]
    special = len(tokenizer("").input_ids)
    records = []
    for _ in range(workload.prompts):
        chosen = [f" {word}" for word in rng.choices(words, k=workload.with_source - special)]
        without_source = chosen[-(workload.without_source - special) :]
        records.append({"prompt": "".join(chosen), "prompt_without_source": "".join(without_source)})
    lengths = {tuple(len(tokenizer(text).input_ids) for text in record.values()) for record in records}
    if lengths != {(workload.with_source, workload.without_source)}:
        raise ValueError(f"the prompts came out with {lengths} tokens")
    return records
