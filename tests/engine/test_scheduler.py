"""The scheduler and the planner, with a fake model runner and the sizes of flan-t5-base."""

import random
import subprocess
import sys

import pytest
from fake_engine import FakeEngine, make_group, make_planner
from hypothesis import given
from hypothesis import strategies as st

from klts.buckets import round_up_to_bucket
from klts.engine.sequence import Status

REQUESTS = st.lists(
    st.tuples(st.integers(1, 3000), st.lists(st.integers(1, 300), min_size=1, max_size=10), st.sampled_from("ab")),
    max_size=30,
)


@given(REQUESTS, st.sampled_from(["cpu", "gpu"]), st.none() | st.integers(1, 5), st.sampled_from([0, 2**29, 2**33]))
def test_every_sequence_finishes_and_each_prompt_is_prefilled_once(requests, platform, max_slots, budget):
    groups = [make_group(i, *request, max_new_tokens=512) for i, request in enumerate(requests)]
    engine = FakeEngine(make_planner(platform, budget), groups, max_slots).run()
    assert all(len(s.token_ids) == s.metadata["length"] for group in groups for s in group.sequences)
    assert set(engine.prefill_counts.values()) <= {1} and not engine.prefilled
    assert engine.admitted == sorted(engine.admitted)
    assert all(shape.slot_count <= (max_slots or 512) for shape in engine.shapes)
    if not budget:
        assert all(shape.slot_count == 1 for shape in engine.shapes)


@given(REQUESTS, st.sampled_from(["cpu", "gpu"]), st.integers(0, 1200), st.sampled_from([0, 2**29, 2**33]))
def test_causal_prompts_finish_with_any_shared_prefix(requests, platform, prefix_length, budget):
    prefixes = [(7,) * (prefix_length // (1 + i % 3)) for i in range(len(requests))]
    groups = [
        make_group(100 + i, *request, max_new_tokens=512, prefix=prefixes[i], is_causal=True)
        for i, request in enumerate(requests)
    ]
    engine = FakeEngine(make_planner(platform, budget), groups, draft_length=None).run()
    assert all(len(s.token_ids) == s.metadata["length"] for group in groups for s in group.sequences)
    assert not engine.prefilled


@pytest.mark.parametrize(("is_causal", "expected"), [(True, 20 + 1 + 50 * 10), (False, 21 + 50 * 30)])
def test_streams_and_records_share_the_pages_of_a_causal_prefix(is_causal, expected):
    groups = [make_group(100 + i, 320, prefix=(7,) * 640, is_causal=is_causal) for i in range(50)]
    assert FakeEngine(make_planner(), groups, max_slots=2).run().prefill_counts.total() == expected


@pytest.mark.parametrize(
    ("platform", "record_count", "expected"), [("cpu", 1, 3), ("cpu", 30, 0), ("cpu", 200, 0), ("gpu", 1, 7)]
)
def test_a_batch_has_a_draft_only_if_its_rows_are_cheap(platform, record_count, expected):
    groups = [make_group(i, 300) for i in range(record_count)]
    assert FakeEngine(make_planner(platform), groups, draft_length=None).run().shapes[0].draft_length == expected


def test_a_batch_stays_within_the_budget_and_uses_a_larger_one():
    def get_largest_batch(budget):
        engine = FakeEngine(make_planner(kv_cache_bytes=budget), [make_group(i, 1000) for i in range(100)]).run()
        return max(engine.planner.costs.get_batch_bytes(shape, 2) for shape in engine.shapes)

    assert 2**27 < get_largest_batch(2**28) <= 2**28 < get_largest_batch(2**32)


def test_a_request_joins_a_running_batch_which_grows_for_it():
    first, second = make_group(0, lengths=[60]), make_group(1, 900, lengths=[2])
    engine = FakeEngine(make_planner(), [first])
    engine.step()
    engine.scheduler.add(second)
    engine.step()
    assert second.sequences[0].status is Status.FINISHED and engine.shapes[1].slot_count == 2


@pytest.mark.parametrize(
    ("platform", "sample_count", "max_slots", "expected"),
    [("cpu", 8, None, 2), ("cpu", 7, None, 1), ("cpu", 8, 4, 1), ("gpu", 200, None, 1)],
)
def test_only_a_cpu_with_64_rows_decodes_two_batches_concurrently(platform, sample_count, max_slots, expected):
    groups = [make_group(i, lengths=[5] * sample_count) for i in range(4)]
    assert len(FakeEngine(make_planner(platform), groups, max_slots).scheduler.schedule().decodes) == expected


def test_abort_removes_a_running_and_a_waiting_request():
    groups = [make_group(i, lengths=[60]) for i in range(3)]
    engine = FakeEngine(make_planner(), groups, max_slots=1)
    engine.step()
    engine.scheduler.abort(0)
    engine.scheduler.abort(1)
    assert engine.run().admitted == [0, 2] and not engine.prefilled
    assert [group.sequences[0].status for group in groups] == [Status.ABORTED, Status.ABORTED, Status.FINISHED]


def test_max_new_tokens_changes_no_shape_until_a_response_is_long():
    def get_shapes(max_new_tokens, length):
        groups = [make_group(i, lengths=[length if i == 0 else 9], max_new_tokens=max_new_tokens) for i in range(16)]
        return FakeEngine(make_planner(), groups).run().shapes

    assert get_shapes(2048, 20) == get_shapes(64, 20)
    assert list(dict.fromkeys(shape.decode_capacity for shape in get_shapes(2048, 300))) == [64, 256, 1024]
    assert get_shapes(2048, 2000)[-1].slot_count == 1  # the one long response does not keep a wide batch


def test_a_larger_compiled_shape_is_reused_until_the_waste_pays_for_a_compilation():
    planner = make_planner()
    wide = FakeEngine(planner, [make_group(i, 500) for i in range(16)]).run().shapes[0]
    shapes = [FakeEngine(planner, [make_group(0, 500)]).run().shapes[0] for _ in range(20)]
    assert shapes[0] == wide and wide.slot_count > 1 and shapes[-1].slot_count == 1


@pytest.mark.parametrize("seed", range(3))
def test_varied_calls_compile_few_programs(seed):
    planner, rng, programs, compiling_calls = make_planner(), random.Random(seed), set(), 0
    for _ in range(150):
        sample_count, lengths = rng.randint(1, 4), sorted(rng.randint(30, 600) for _ in range(rng.randint(1, 16)))
        groups = [
            make_group(i, n, [rng.randint(3, 30) for _ in range(sample_count)]) for i, n in enumerate(lengths[::-1])
        ]
        used = FakeEngine(planner, groups).run().programs
        compiling_calls, programs = compiling_calls + (not used <= programs), programs | used
    assert compiling_calls <= 20


def test_buckets_by_hand():
    assert [round_up_to_bucket(n, 8) for n in (0, 1, 32, 33, 512, 513, 1100)] == [32, 32, 32, 64, 512, 576, 1152]


def test_the_scheduler_imports_no_jax():
    code = "import sys, klts.engine.scheduler; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
