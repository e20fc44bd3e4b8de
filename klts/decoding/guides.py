"""Guides: pure functions from what the streams predict to the logits and temperature to sample with."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from klts.decoding.settings import Settings
from klts.decoding.token_masks import TokenMasks
from klts.errors import KltsError, make_unknown_name_error

RowValues = Float[Array, " rows"]
Logits = Float[Array, "rows vocab"]

_MAX_LOG_RATIO = 1e4


class GuideInputs(NamedTuple):
    """A guide's inputs at one step. With one stream, `log_q` is `log_p` and the divergences are 0."""

    log_p: Logits  # with the source
    log_q: Logits  # without it
    kl: RowValues
    mean_kl: RowValues  # over this sample's steps so far, this one included
    surprise: RowValues  # the summed surprisal of this sample's tokens, in nats; a greedy token adds 0
    drawn: Int[Array, " rows"]  # the number of tokens generated so far
    marks: TokenMasks


Guide = Callable[[GuideInputs, Settings], tuple[Logits, RowValues]]
Converter = Callable[[RowValues, RowValues, RowValues], RowValues]


def compute_kl(log_p: Logits, log_q: Logits) -> RowValues:
    """KL(p || q) in nats, with no clipping."""
    # p may underflow to 0 where q is truly 0, and 0 * inf is NaN.
    terms = jnp.where(log_q == -jnp.inf, jnp.inf, jnp.exp(log_p) * (log_p - log_q))
    total = jnp.where(log_p == -jnp.inf, 0.0, terms).sum(-1)
    return jnp.where(total < 0, 0.0, total)  # only rounding can make it negative


def half_life_temperature(kl: RowValues, base: RowValues, sigma: RowValues) -> RowValues:
    """Returns `base * 0.5 ** (kl / sigma)`, with `kl` and `sigma` in nats."""
    # inf / inf is NaN, and an infinite sigma means no guidance whatever the divergence.
    halvings = jnp.where(jnp.isinf(sigma) | (kl == 0), 0.0, kl / sigma)
    return base * jnp.exp2(-halvings)


def suppress_eos(logits: Logits, inputs: GuideInputs, settings: Settings) -> Logits:
    """Masks the end tokens until a sample has `min_new_tokens`."""
    return jnp.where((inputs.drawn < settings.min_new_tokens)[:, None] & inputs.marks.is_end, -jnp.inf, logits)


def baseline(inputs: GuideInputs, settings: Settings) -> tuple[Logits, RowValues]:
    """Plain temperature sampling."""
    return inputs.log_p, settings.temperature


@dataclasses.dataclass(frozen=True)
class KlGuide:
    """The paper's method (Chang et al. 2023). Equal converters make equal guides, which compile once."""

    converter: Converter = half_life_temperature

    def __call__(self, inputs: GuideInputs, settings: Settings) -> tuple[Logits, RowValues]:
        temperature = self.converter(inputs.kl, settings.temperature, settings.sigma)
        return inputs.log_p, jnp.where(jnp.isinf(settings.sigma), settings.temperature, temperature)


def _apply_contrast(inputs: GuideInputs, weight: RowValues) -> Logits:
    """Returns `(1 + weight) * log_p - weight * log_q`."""
    # The bound keeps a token finite, and far ahead, if it is impossible without the source.
    log_ratio = jnp.clip(inputs.log_p - inputs.log_q, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return jnp.where(inputs.log_p == -jnp.inf, -jnp.inf, inputs.log_p + weight[:, None] * log_ratio)


def kl_contrast(inputs: GuideInputs, settings: Settings) -> tuple[Logits, RowValues]:
    """The logits of `cad` at the temperature of `kl`."""
    temperature = half_life_temperature(inputs.kl, settings.temperature, settings.sigma)
    return _apply_contrast(inputs, settings.alpha), temperature


def context_aware(inputs: GuideInputs, settings: Settings) -> tuple[Logits, RowValues]:
    """Context-aware decoding (Shi et al. 2023): a fixed contrast."""
    return _apply_contrast(inputs, settings.alpha), settings.temperature


def compute_jensen_shannon(log_p: Logits, log_q: Logits) -> RowValues:
    """The Jensen-Shannon divergence in nats, at most ln 2."""
    log_mean = jnp.logaddexp(log_p, log_q) - jnp.log(2.0)
    return (compute_kl(log_p, log_mean) + compute_kl(log_q, log_mean)) / 2


def adacad(inputs: GuideInputs, settings: Settings) -> tuple[Logits, RowValues]:
    """AdaCAD (Wang et al. 2024): contrast as strong as the streams disagree."""
    weight = jnp.maximum(compute_jensen_shannon(inputs.log_p, inputs.log_q), settings.alpha_floor)
    return _apply_contrast(inputs, weight), settings.temperature


def entropy(inputs: GuideInputs, settings: Settings) -> tuple[Logits, RowValues]:
    """Entropy-based dynamic temperature (Zhang et al. 2024): lower where the entropy is low."""
    entropy_nats = -jnp.where(inputs.log_p == -jnp.inf, 0.0, jnp.exp(inputs.log_p) * inputs.log_p).sum(-1)
    return inputs.log_p, settings.temperature * 0.8 ** (settings.theta / jnp.maximum(entropy_nats, 1e-30))


class GuideProperties(NamedTuple):
    """What a guide reads. The defaults are for a user's own guide, which may read anything."""

    stream_count: int = 2
    reads_sigma: bool = True


_BUILT_IN_GUIDES: dict[str, tuple[Guide, GuideProperties]] = {
    "kl": (KlGuide(), GuideProperties()),
    "kl_contrast": (kl_contrast, GuideProperties()),
    "baseline": (baseline, GuideProperties(stream_count=1, reads_sigma=False)),
    "cad": (context_aware, GuideProperties(reads_sigma=False)),
    "adacad": (adacad, GuideProperties(reads_sigma=False)),
    "entropy": (entropy, GuideProperties(stream_count=1, reads_sigma=False)),
}
GUIDES = {name: guide for name, (guide, _) in _BUILT_IN_GUIDES.items()}
# T5X's gin files call the paper's method `kl_guided`.
ALIASES = {"kl_guided": "kl"}


def apply_row_guides(inputs: GuideInputs, settings: Settings) -> tuple[Logits, RowValues]:
    """Gives each row the guide at its `guide_index` in `GUIDES`. One that no row has is not computed."""

    def apply_guide(index: int, guide: Guide, result: tuple[Logits, RowValues]) -> tuple[Logits, RowValues]:
        (logits, temperature), is_selected = guide(inputs, settings), jnp.asarray(settings.guide_index) == index
        return jnp.where(is_selected[:, None], logits, result[0]), jnp.where(is_selected, temperature, result[1])

    result = baseline(inputs, settings)
    for index, guide in enumerate(GUIDES.values()):
        apply = functools.partial(apply_guide, index, guide)
        result = jax.lax.cond(jnp.any(jnp.asarray(settings.guide_index) == index), apply, lambda same: same, result)
    return result


def find_guide(guide: str | Guide, converter: Converter | None = None) -> Guide:
    """A guide by name, or the user's own; `converter` replaces the formula of `kl`."""
    if not callable(guide):
        name = ALIASES.get(str(guide), str(guide))
        if name not in GUIDES:
            raise make_unknown_name_error("guide", guide, [*GUIDES, *ALIASES])
        guide = GUIDES[name]
    if converter is None:
        return guide
    if not isinstance(guide, KlGuide):
        raise KltsError("a converter works with the guide kl only")
    return KlGuide(converter)


def simplify_guide(guide: Guide, sigma: Any) -> Guide:
    """Returns `baseline`, which needs no second stream, for `kl` with any converter if `sigma` is known to be inf."""
    is_off = sigma is not None and not isinstance(sigma, jax.core.Tracer) and np.isinf(sigma).all()
    return baseline if isinstance(guide, KlGuide) and is_off else guide


def get_guide_properties(guide: Guide) -> GuideProperties:
    guide = GUIDES["kl"] if isinstance(guide, KlGuide) else guide
    return next((properties for known, properties in _BUILT_IN_GUIDES.values() if known == guide), GuideProperties())
