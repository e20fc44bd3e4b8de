"""The arguments of a sampler's decode program."""

from klts.decoding.guides import GUIDES
from klts.engine.cost_model import BatchShape
from klts.engine.kv_cache import allocate_cache
from klts.engine.scheduler import DecodeBatch


def get_decode_arguments(sampler):
    batch = DecodeBatch(GUIDES["kl"], BatchShape(4, 3, 96, 32, 3), [None] * 4)
    with sampler.create_engine() as engine:
        inputs = engine.runner.build_decode_inputs(batch, max_steps=8, min_free_slots=4)
    cache = allocate_cache(batch.shape, 2, sampler.dtype, sampler.model)
    static = {"model": sampler.model, "guide": batch.guide, "draft_length": 3, "draft_cost_ratio": 1.0}
    return (sampler.params, cache, inputs), static
