"""The server's planner uses only the shapes that it lists."""

import pytest
from fake_engine import MODEL, FakeEngine, make_group
from hypothesis import given
from hypothesis import strategies as st

from klts.backend.config import BackendConfig
from klts.engine.batch_planner import BatchLimits
from klts.engine.fixed_planner import FixedPlanner

REQUESTS = st.lists(st.tuples(st.integers(1, 2048), st.lists(st.integers(1, 512), min_size=1, max_size=6)), max_size=20)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@given(REQUESTS, st.sampled_from([0, 2**31, 2**34]))
def test_requests_that_arrive_one_by_one_finish_in_listed_shapes(platform, requests, budget):
    planner = FixedPlanner(MODEL.with_backend(BackendConfig.for_platform(platform)), 4, budget, 4)
    planner.decode_shapes = planner.list_decode_shapes(2048, 512, BatchLimits())
    engine, groups = (
        FakeEngine(planner),
        [make_group(i, *request, max_new_tokens=512) for i, request in enumerate(requests)],
    )
    for group in groups:
        engine.scheduler.add(group)
        engine.step()
    assert engine.run().programs <= {*planner.decode_shapes, *((1, n) for n, _ in planner.list_prefill_shapes(2048))}
    assert all(len(s.token_ids) == s.metadata["length"] for group in groups for s in group.sequences)
