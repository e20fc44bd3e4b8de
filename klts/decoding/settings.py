"""The sampling parameters of each row. All are traced, so a new value never recompiles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from klts.defaults import DEFAULTS
from klts.errors import KltsError


class Settings(NamedTuple):
    """One value per row. `klts.Setting` describes the fields."""

    temperature: Float[Array, " rows"]
    sigma: Float[Array, " rows"]
    top_k: Int[Array, " rows"]
    top_p: Float[Array, " rows"]
    min_p: Float[Array, " rows"]
    alpha: Float[Array, " rows"]
    alpha_floor: Float[Array, " rows"]
    theta: Float[Array, " rows"]
    min_new_tokens: Int[Array, " rows"]
    guide_index: Int[Array, " rows"] | None = None  # only for `apply_row_guides`


class Constraint(NamedTuple):
    dtype: type
    description: str
    is_valid: Callable[[np.ndarray], np.ndarray]


_NON_NEGATIVE = Constraint(np.float32, "a finite number, 0 or more", lambda x: (x >= 0) & (x < 1e30))
_PROBABILITY = Constraint(np.float32, "between 0 and 1", lambda x: (x >= 0) & (x <= 1))
_COUNT = Constraint(np.int32, "an integer, 0 or more", lambda x: (x >= 0) & (x < 2**31) & (x == np.floor(x)))

CONSTRAINTS = {
    "sigma": Constraint(np.float32, "greater than 0 (inf turns guidance off)", lambda x: x > 0),
    **dict.fromkeys(["temperature", "alpha", "alpha_floor", "theta"], _NON_NEGATIVE),
    **dict.fromkeys(["top_p", "min_p"], _PROBABILITY),
    **dict.fromkeys(["top_k", "min_new_tokens"], _COUNT),
}
# For a parameter that the caller omits, and for an idle row.
UNSET_VALUES = DEFAULTS | {"sigma": math.inf, "top_p": 1.0}


def check_setting(name: str, value: Any) -> None:
    """Raises if `value` violates the constraint of the parameter `name`. A traced value passes."""
    if isinstance(value, jax.core.Tracer):
        return
    values, constraint = np.asarray(value), CONSTRAINTS[name]
    if not jnp.issubdtype(values.dtype, jnp.number) or not constraint.is_valid(values.astype(np.float64)).all():
        raise KltsError(f"{name} must be {constraint.description}, not {values.tolist()!r}")


def make_settings(row_count: int, **values: Any) -> Settings:
    """Validates scalars or per-row arrays, and broadcasts them to `row_count` rows."""
    for name, value in values.items():
        check_setting(name, value)
    values = UNSET_VALUES | values
    return Settings(**{k: jnp.broadcast_to(jnp.asarray(values[k], c.dtype), row_count) for k, c in CONSTRAINTS.items()})
