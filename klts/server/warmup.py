"""Compiles every program that a request can need."""

import contextlib
import copy
import functools
from collections.abc import Callable

from klts.config import Options, Setting
from klts.engine.cost_model import BatchShape
from klts.engine.fixed_planner import FixedPlanner
from klts.engine.pages import PAGE_SIZE, PrefillBatch, PrefillChunk
from klts.engine.prefill_runner import PrefillRunner
from klts.judging.model_judge import ModelJudge
from klts.judging.verdicts import Judge
from klts.runtime import ModelRuntime
from klts.text.examples import Example

_MAX_JUDGE_TOKENS = 2048  # a longer pair is compiled when it occurs


def create_fixed_planner(runtime: ModelRuntime, buckets_per_octave: int) -> FixedPlanner:
    return FixedPlanner(runtime.model, runtime.dtype.itemsize, runtime.planner.kv_cache_bytes, buckets_per_octave)


def list_warmup_tasks(
    runtime: ModelRuntime, planner: FixedPlanner, options: Options, judge: Judge | None
) -> list[Callable[[], object]]:
    """Returns a function for each program. It also gives a built-in `judge` a fixed planner."""
    tasks: list = [functools.partial(_run_decode, runtime, planner, options, shape) for shape in planner.decode_shapes]
    prefill_shapes = planner.list_prefill_shapes(options.max_input_tokens or 0)
    tasks += [functools.partial(_run_prefill, runtime, *shape) for shape in prefill_shapes]
    if isinstance(judge, ModelJudge):
        judge.planner = create_fixed_planner(judge.runtime, buckets_per_octave=2)
        shapes = judge.planner.list_prefill_shapes(_MAX_JUDGE_TOKENS)
        lengths = {length for length, _ in shapes}
        if not judge.runtime.model.is_encoder_decoder:  # it prefills pages, and then scores by their capacity
            tasks += [functools.partial(_run_prefill, judge.runtime, *shape) for shape in shapes]
            lengths = {past_capacity for _, past_capacity in shapes if past_capacity}
        tasks += [functools.partial(judge.score_prompts, {(0,) * length}) for length in sorted(lengths)]
    return tasks


def _run_decode(runtime: ModelRuntime, planner: FixedPlanner, options: Options, shape: BatchShape) -> None:
    planner, example = copy.copy(planner), Example(prompt="a", prompt_without_source="b")
    planner.decode_shapes = [shape]
    one_token = Options(max_new_tokens=1, max_input_tokens=options.max_input_tokens)
    [sequences] = runtime.requests.build_requests([(0, example)], lambda _: [(Setting(), 0)], one_token)
    sequences[0].prompt.ids.extend([0, 0])  # so that a decoder-only model has a page to insert
    with runtime.create_engine(planner=planner) as engine:
        engine.add_request(0, sequences)
        engine.step()


def _run_prefill(runtime: ModelRuntime, length: int, past_capacity: int) -> None:
    row_count = runtime.backend.data_parallel_size
    with contextlib.closing(PrefillRunner(runtime.model, runtime.params)) as runner:
        if past_capacity:
            runner.submit(PrefillBatch([PrefillChunk((0,), (b"past",))], row_count, PAGE_SIZE, 0))
        chunk = PrefillChunk((0,), (b"new",), (b"past",) * bool(past_capacity))
        runner.submit(PrefillBatch([chunk], row_count, length, past_capacity))
        runner.get_pages([b"new"])[0].blocks.result()
