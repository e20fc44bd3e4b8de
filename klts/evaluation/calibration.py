"""Choosing sigma from the KL that a model shows on a few dozen examples."""

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

from klts.errors import KltsError
from klts.generation_stats import GenerationStats
from klts.sampler import Sampler

DEFAULT_EXAMPLES = 48
HISTOGRAM_EDGES = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, np.inf)
# Fractions of the base temperature for the average token. The first is where sweeps have their knee.
RECOMMENDED_TEMPERATURE_RATIO, CAUTIOUS_TEMPERATURE_RATIO = 2 / 3, 1 / 2


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What guidance will do on a model, a template and some data."""

    sigma: float | None  # None when the source changes nothing
    verdict: str  # ok, no_effect or always_large
    advice: str
    median_kl: float
    tokens: int
    histogram: list[int]  # tokens between each two of HISTOGRAM_EDGES
    cautious_sigma: float | None  # gives up some variety for attribution


def calibrate(sampler: Sampler, examples: Iterable[Any], **keywords: Any) -> Calibration:
    """Samples at the base temperature while measuring KL. Returns the recommended sigma.

    Args:
      sampler: the model.
      examples: a few dozen records, as for `Sampler.generate`.
      **keywords: those of `Sampler.generate`, except `guide`, `sigma` and `converter`.
    """
    for name in keywords.keys() & {"guide", "sigma", "converter"}:
        raise KltsError(f"calibrate finds sigma for you, and takes no {name}")
    # Large enough to leave the temperature unchanged, and finite, so that the second stream runs.
    samples = sampler.generate(examples, guide="kl", sigma=1e30, **keywords)
    for notice in GenerationStats.from_records(sample.record() for sample in samples).format_notices():
        logging.getLogger("klts").warning(notice)
    return calibrate_from_kl(np.array([kl for sample in samples for kl in sample.kl], float))


def calibrate_from_kl(kl: Float[np.ndarray, " tokens"]) -> Calibration:
    if not len(kl):
        raise KltsError("there are no tokens to calibrate on")
    sigmas = np.geomspace(1e-4, 1e3, 281)
    mean_ratios = np.array([np.exp2(-kl / sigma).mean() for sigma in sigmas])
    sigma: float | None
    cautious: float | None
    targets = RECOMMENDED_TEMPERATURE_RATIO, CAUTIOUS_TEMPERATURE_RATIO
    sigma, cautious = (float(f"{np.interp(target, mean_ratios, sigmas):.2g}") for target in targets)
    if np.quantile(kl, 0.95) < 0.02:
        sigma, cautious, verdict = None, None, "no_effect"
        advice = (
            "The source changes almost nothing, so guidance will do nothing. Check with --show-prompts that "
            "the template shows the source, or try a model that follows it."
        )
    elif np.quantile(kl, 0.25) > 1:
        verdict = "always_large"
        advice = (
            "KL is large on nearly every token, so guidance lowers every temperature alike. The model may never have "
            "seen a prompt without a source: teach it with `klts finetune --source-dropout`."
        )
    else:
        verdict = "ok"
        advice = f"Use --sigma {sigma:g} for the best trade-off, or {cautious:g} to keep closer to the source."
    histogram = np.histogram(kl, HISTOGRAM_EDGES)[0].tolist()
    return Calibration(sigma, verdict, advice, float(np.median(kl)), len(kl), histogram, cautious)
