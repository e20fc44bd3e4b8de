"""The least time that the hardware allows, from its measured matmul rate and memory bandwidth."""

import functools
import itertools
import math
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from workloads import Workload

import klts
from klts.models.base import Model


def measure_best_time(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def _get_compile_events() -> list[str]:
    events: list[str] = []
    name = "/jax/core/compile/backend_compile_duration"  # also sent when a program loads from the disk cache
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: event == name and events.append(event))
    return events


def count_compilations() -> int:
    """Returns how many programs JAX has compiled or loaded since the first call."""
    return len(_get_compile_events())


class Hardware(NamedTuple):
    flops: float
    bytes_per_second: float
    itemsize: int

    @classmethod
    def measure(cls, dtype: Any) -> Self:
        size = 2048 if jax.default_backend() == "cpu" else 8192
        square = jax.random.normal(jax.random.key(0), (size, size), dtype)  # a GPU is faster on constants
        tall, product = jnp.tile(square, (32, 1)), jax.jit(jnp.dot)
        flops = 2 * size**3 / measure_best_time(lambda: product(square, square), 6)
        vector = square[0]
        return cls(flops, tall.nbytes / measure_best_time(lambda: product(tall, vector), 6), square.itemsize)

    def estimate_seconds(self, multiplications: float, values_read: float) -> float:
        return max(2 * multiplications / self.flops, values_read * self.itemsize / self.bytes_per_second)


def count_parameters(model: Model, *prefixes: str) -> int:
    return sum(math.prod(w.shape) for path, w in model.get_weights().items() if path.startswith(prefixes))


def count_step_weights(model: Model) -> int:
    """Returns the number of weights that a decode step reads."""
    return count_parameters(model, "decoder/") + model.vocab_size * model.block.hidden_size


def count_prefill_multiplications(model: Model, tokens: int) -> int:
    """Returns the multiplication count of prefilling one prompt of `tokens` tokens."""
    inner = model.block.num_heads * model.block.head_dim
    if model.is_encoder_decoder:
        return tokens * (
            count_parameters(model, "encoder/", "memory/") + 2 * model.encoder_layer_count * inner * tokens
        )
    return tokens * (count_parameters(model, "decoder/") + model.layer_count * inner * tokens)


def count_prefill_work(sampler: klts.Sampler, examples: list[klts.Example], stream_count: int = 2) -> int:
    """Returns the multiplications for each example's prompts. A decoder-only model needs their common prefix once."""
    count, total = functools.partial(count_prefill_multiplications, sampler.model), 0
    for prompt in map(sampler.prompts, examples):
        total += count(len(prompt.ids))
        if stream_count > 1:
            shared_length = sum(itertools.takewhile(bool, map(operator.eq, prompt.ids, prompt.ids_without_source)))
            shared_length *= not sampler.model.is_encoder_decoder
            total += count(len(prompt.ids_without_source)) - count(shared_length)
    return total


def estimate_roofline(model: Model, workload: Workload, hardware: Hardware) -> float:
    """For guided sampling: matrix products and attention alone, each at the better of its two limits."""
    block, prompts = model.block, workload.prompts
    lengths = (workload.with_source, workload.without_source)
    prefill = hardware.estimate_seconds(prompts * sum(count_prefill_multiplications(model, n) for n in lengths), 0)
    weights = count_step_weights(model)
    rows, decode_length = prompts * workload.samples, workload.new_tokens / 2
    per_token = 2 * model.layer_count * block.head_dim
    attention = hardware.estimate_seconds(
        rows * (sum(lengths) + 2 * decode_length) * per_token * block.num_heads,
        (prompts * sum(lengths) + 2 * rows * decode_length) * per_token * block.num_kv_heads,
    )
    return prefill + workload.new_tokens * (hardware.estimate_seconds(2 * rows * weights, weights) + attention)
