"""How a guided model decodes: the values behind the gin macros."""

import dataclasses
import math
from typing import Any

import jax
from jaxtyping import Array

from klts.config import LIMITS, Setting, validate_integer
from klts.defaults import DEFAULTS
from klts.text.templates import Template

# For an example that does not go through a template.
DEFAULT_SIGMA = Template.sigma


@dataclasses.dataclass(frozen=True, kw_only=True)
class Guidance(Setting):
    """The settings of `klts generate`, and those of a run. None leaves a value to the task or the model."""

    min_new_tokens: int = DEFAULTS["min_new_tokens"]
    max_new_tokens: int | None = None
    num_decodes: int | None = None
    return_all_decodes: bool | None = None
    seed: int = DEFAULTS["seed"]

    def __post_init__(self) -> None:
        if self.sigma == "inf":  # gin has no literal for it
            object.__setattr__(self, "sigma", math.inf)
        super().__post_init__()
        limits = LIMITS | {"num_decodes": LIMITS["num_samples"], "seed": (0, 2**32 - 1)}
        for name in ("min_new_tokens", "max_new_tokens", "num_decodes", "seed"):
            if getattr(self, name) is not None:
                validate_integer(name, getattr(self, name), *limits[name])

    def record(self) -> dict[str, Any]:
        """Returns all fields as strict JSON."""
        names = [field.name for field in dataclasses.fields(self)]
        return {name: getattr(self, name) for name in names} | super().record()

    def get_loop_settings(self) -> dict[str, Any]:
        """Returns the fields of `Settings` that are not None here."""
        values = self.get_numeric_params() | {"min_new_tokens": self.min_new_tokens}
        return {name: value for name, value in values.items() if value is not None}

    def derive_key(self, rng: Array | None) -> Array:
        """Folds `seed` into `rng`, which T5X's scripts fix. Seed 0 leaves it unchanged, and samples as T5X does."""
        rng = jax.random.PRNGKey(0) if rng is None else rng
        return jax.random.fold_in(rng, self.seed) if self.seed else rng
