import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from klts.decoding.constraints import Constraints, apply_constrained_guide
from klts.decoding.guides import GuideInputs, baseline
from klts.decoding.settings import make_settings
from klts.decoding.token_masks import TokenMasks

P = np.array([0.4, 0.3, 0.2, 0.1])  # token 1 is in the source, and token 3 ends a response


@pytest.mark.parametrize(
    ("position", "prefix", "excluded", "bias", "weights"),
    [
        (0, [-1, -1, -1], [-1, -1], 0, [4, 3, 2, 1]),
        (0, [-1, -1, -1], [0, -1], 0, [0, 3, 2, 1]),
        (0, [2, 0, -1], [2, 0], 0, [0, 0, 1, 0]),
        (1, [2, 0, -1], [2, 0], 0, [1, 0, 0, 0]),
        (2, [2, 0, -1], [2, 0], 0, [0, 3, 0, 1]),
        (3, [2, 0, -1], [2, 0], 0, [4, 3, 2, 1]),
        (0, [-1, -1, -1], [-1, -1], np.log(2), [4, 6, 2, 2]),
    ],
)
def test_constraints_by_hand(position, prefix, excluded, bias, weights):
    log_p, zero = jnp.log(P)[None], jnp.zeros(1)
    masks = TokenMasks(jnp.arange(4)[None] == 1, jnp.arange(4) == 3, None)
    inputs = GuideInputs(log_p, log_p, zero, zero, zero, jnp.array([position]), masks)
    constraints = Constraints(jnp.array([prefix]), jnp.array([excluded]), zero + bias)
    logits, temperature = apply_constrained_guide(baseline, constraints, inputs, make_settings(1, temperature=0.5))
    assert special.softmax(np.asarray(logits[0])) == pytest.approx(np.divide(weights, sum(weights)), abs=1e-6)
    assert temperature.item() == 0.5
