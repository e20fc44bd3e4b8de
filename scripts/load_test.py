"""Starts `klts serve` on loopback, and measures its throughput and its endurance under 16 concurrent clients.

    python scripts/load_test.py FILE --model MODEL [--limit 96] [--requests 2000] [-- FLAGS OF klts serve]

FILE needs a source and a query in each record.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import psutil

import klts

CLIENT_COUNT = 16
GUIDES = ["kl", "kl_contrast", "baseline", "cad", "adacad", "entropy"]
BAD_FIELDS = [{"sigma": -1}, {"guide": "os:system"}, {"template": "x"}, {"n": 0}, {"source": "long " * 9000}]


class Server:
    def __init__(self, model: str, flags: list[str]) -> None:
        command, start = [sys.executable, "-m", "klts", "serve", "--model", model, "--port", "0", *flags], time.time()
        environment = os.environ | {"JAX_LOG_COMPILES": "1"}
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        url = next(line for line in self.process.stderr if "ready at" in line).split()[-1]
        print(f"ready after {time.time() - start:.0f} s", flush=True)
        self.model, self.client, self.log = model, openai.OpenAI(base_url=url, api_key="none", max_retries=0), []
        threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True).start()

    def complete(self, record: dict[str, Any], stream: bool = False, timeout: float = 600, **fields: Any) -> Any:
        messages, extra = [{"role": "user", "content": record["query"]}], {"source": record["source"]} | fields
        create = self.client.chat.completions.create
        return create(model=self.model, messages=messages, stream=stream, timeout=timeout, extra_body=extra)


def measure_throughput(server: Server, records: list[dict[str, Any]]) -> None:
    sampler = klts.Sampler.from_pretrained(server.model)
    sampler.generate(records, seed=1)  # compiles
    sampler.clear_prefix_cache()
    start = time.perf_counter()
    expected = [sample.response for sample in sampler.generate(records, seed=1)]
    middle = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        actual = [r.choices[0].message.content for r in clients.map(lambda r: server.complete(r, seed=1), records)]
    times = middle - start, time.perf_counter() - middle
    alone = [server.complete(record, seed=1).choices[0].message.content for record in records]
    counts = [sum(map(str.__eq__, actual, other)) for other in (alone, expected)]
    print(f"{len(records)} records: generate {times[0]:.1f} s, server {times[1]:.1f} s ({times[0] / times[1]:.0%})")
    print(f"{counts[0]} responses equal their single run, and {counts[1]} that of generate", flush=True)


def send_varied_request(server: Server, records: list[dict[str, Any]], has_judge: bool, index: int) -> str:
    """Returns the kind of request, after checking its outcome."""
    rng = random.Random(index)
    record = rng.choice(records)
    record = record | {"source": record["source"][: int(20 * 100 ** rng.random() ** 2)] * rng.choice([1] * 49 + [3])}
    fields = {"guide": rng.choice(GUIDES), "n": rng.choice([1, 1, 1, 2]), "max_tokens": rng.choice([2, 4, 8, 16])}
    kind = rng.choices(["plain", "streamed", "disconnected", "bad", "judged"], [45, 30, 12, 12, has_judge])[0]
    try:
        if kind == "disconnected":
            with contextlib.suppress(openai.APITimeoutError):
                stream = server.complete(record, rng.random() < 0.5, 0.2, max_tokens=200)
                getattr(stream, "close", lambda: None)()
        elif kind == "streamed":
            assert sum(bool(c.choices[0].finish_reason) for c in server.complete(record, True, **fields)) == fields["n"]
        else:
            fields |= {"bad": rng.choice(BAD_FIELDS), "judged": {rng.choice(["select", "cite"]): True}}.get(kind, {})
            assert len(server.complete(record, **fields).choices) == fields["n"] and kind != "bad"
    except (openai.APIError, AssertionError) as error:
        return kind if kind == "bad" and isinstance(error, openai.BadRequestError) else f"FAILED {kind}: {error}"
    return kind


def iter_endurance_reports(server: Server, records: list[dict[str, Any]], count: int, has_judge: bool) -> Iterator[str]:
    outcomes: collections.Counter = collections.Counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        for indices in itertools.batched(range(count), max(count // 4, 1)):
            outcomes.update(clients.map(lambda i: send_varied_request(server, records, has_judge, i), indices))
            resident = psutil.Process(server.process.pid).memory_info().rss / 1e9
            compilation_count = sum("Compiling" in line for line in server.log)
            yield f"after {outcomes.total()}: {resident:.2f} GB, {compilation_count} compilations, {dict(outcomes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--limit", type=int, default=96)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_intermixed_args()
    examples = klts.read_examples(args.file, limit=args.limit)
    records = [{"source": example.source_text, "query": example.get_text("query")} for example in examples]
    server = Server(args.model, args.flags)
    try:
        measure_throughput(server, records)
        for report in iter_endurance_reports(server, records, args.requests, "--no-judge" not in args.flags):
            print(report, flush=True)
    finally:
        server.process.terminate()
        print(f"exit status {server.process.wait()}; log after ready: {server.log[:5]}")


if __name__ == "__main__":
    main()
