"""The validated settings of a run."""

import dataclasses
import math
import numbers
import secrets
from pathlib import Path
from typing import Any, Self

from klts.decoding.guides import ALIASES, Guide, KlGuide, find_guide, get_guide_properties, simplify_guide
from klts.decoding.settings import check_setting
from klts.defaults import DEFAULT_MODEL, DEFAULTS, SELECTION_DEFAULTS
from klts.errors import KltsError, make_unknown_name_error
from klts.identity import identify_function
from klts.text.templates import Template

LIMITS = {
    "num_samples": (1, 10_000),
    "max_candidates": (1, 80_000),
    "max_new_tokens": (1, 32_768),
    "min_new_tokens": (0, 32_768),
    "max_input_tokens": (8, 262_144),
    "batch_size": (1, 4_096),
    "speculative_tokens": (0, 32),
    "seed": (0, 2**64 - 1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """How tokens are sampled. Each sample of a run may have its own.

    Attributes:
      guide: a name in `klts.decoding.guides.GUIDES`, or a function.
      sigma: the KL, in nats, that halves the temperature. None is the template's, and `math.inf` disables guidance.
      temperature: before guidance; 0 is greedy.
      top_k: keeps this many tokens; 0 is off.
      top_p: then keeps the fewest tokens with this probability; 1 is off and 0 is greedy.
      min_p: then drops tokens under this fraction of the highest probability; 0 is off.
      alpha: the contrast weight of `cad`.
      alpha_floor: the minimum contrast weight of `adacad`.
      theta: the strength of `entropy`.
    """

    guide: str | Guide = DEFAULTS["guide"]
    sigma: float | None = None
    temperature: float = DEFAULTS["temperature"]
    top_k: int = DEFAULTS["top_k"]
    top_p: float = DEFAULTS["top_p"]
    min_p: float = DEFAULTS["min_p"]
    alpha: float = DEFAULTS["alpha"]
    alpha_floor: float = DEFAULTS["alpha_floor"]
    theta: float = DEFAULTS["theta"]

    def __post_init__(self) -> None:
        find_guide(self.guide)
        for name, value in self.get_numeric_params().items():
            if value is None and name == "sigma":
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise KltsError(f"{name} must be a number, not {value!r}")
            check_setting(name, float(value))
            object.__setattr__(self, name, int(float(value)) if name == "top_k" else float(value))

    def get_numeric_params(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTING_NAMES if name != "guide"}

    def resolve_sigma(self, template: Template | None) -> Self:
        """Returns a copy with the user's sigma or else `template`'s, or infinity if the guide reads none."""
        reads_sigma = get_guide_properties(find_guide(self.guide)).reads_sigma
        sigma = (self.sigma or (template or Template).sigma) if reads_sigma else math.inf
        return self if sigma == self.sigma else dataclasses.replace(self, sigma=sigma)

    def resolve_guide(self) -> Guide:
        return simplify_guide(find_guide(self.guide), self.sigma)

    def record(self) -> dict[str, Any]:
        """Returns the fields as strict JSON, in which infinity is the string "inf"."""
        guide = self.guide
        if isinstance(guide, KlGuide):
            guide = f"kl:{identify_function(guide.converter)}"
        name = ALIASES.get(guide, guide) if isinstance(guide, str) else identify_function(guide)
        return {"guide": name} | {k: "inf" if v == math.inf else v for k, v in self.get_numeric_params().items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What all samples of a run share.

    Attributes:
      num_samples: samples per example and setting.
      max_new_tokens: including the end token. None is `DEFAULT_CHAT_NEW_TOKENS` for a chat model, and else
        `DEFAULT_NEW_TOKENS`.
      min_new_tokens: end tokens and stop strings are ignored before this many tokens.
      seed: part of each sample's random key. None draws one, which each sample's `settings` has.
      stop: strings that end a response.
      template: a name, a Jinja file or Jinja text. None selects one by each record's fields.
      max_input_tokens: a longer prompt is truncated. None is the model's default.
      batch_size: prompts decoded at once. None fits it to their length.
      speculative_tokens: the draft length, which never changes a sample. None is automatic, and 0 is off.
      chat: whether to use the model's chat template. None uses it if there is one.
      select: returns the best `num_samples` of candidates that are drawn in rounds, each marked `accepted` or not.
      max_candidates: for one example and setting. None is `CANDIDATES_PER_SAMPLE` times `num_samples`.
      cite: adds `sentences`, with each one's attribution and citation.
      judge: for `select` and `cite`; a model by name or directory, `module:function`, or a function.
      template_sigmas: pairs of a template's name and a default sigma that replaces its own.
    """

    num_samples: int = 1
    max_new_tokens: int | None = None
    min_new_tokens: int = DEFAULTS["min_new_tokens"]
    seed: int = DEFAULTS["seed"]
    stop: tuple[str, ...] = ()
    template: str | Path | Template | None = None
    max_input_tokens: int | None = None
    batch_size: int | None = None
    speculative_tokens: int | None = None
    chat: bool | None = None
    select: bool = False
    max_candidates: int | None = None
    cite: bool = False
    judge: Any = dataclasses.field(default=DEFAULT_MODEL, hash=False)
    template_sigmas: tuple[tuple[str, float], ...] = ()

    def __post_init__(self) -> None:
        if self.seed is None:
            object.__setattr__(self, "seed", secrets.randbits(53))  # JavaScript reads this many bits exactly
        for name, (minimum, maximum) in LIMITS.items():
            value = getattr(self, name)
            if value is not None or getattr(Options, name) is not None:
                object.__setattr__(self, name, validate_integer(name, value, minimum, maximum))
        if self.min_new_tokens > (self.max_new_tokens or math.inf):
            raise KltsError(f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})")
        if not isinstance(self.chat, bool | None):
            raise KltsError(f"chat must be True, False or None, not {self.chat!r}")
        self._validate_selection()
        stop = tuple(self.stop) if isinstance(self.stop, list | tuple) else (self.stop,)
        if not all(isinstance(text, str) and text for text in stop):
            raise KltsError(f"stop must be text that is not empty, or a list of such, not {self.stop!r}")
        object.__setattr__(self, "stop", stop)

    @property
    def uses_judge(self) -> bool:
        return self.select or self.cite

    def _validate_selection(self) -> None:
        for name in ("select", "cite"):
            if not isinstance(getattr(self, name), bool):
                raise KltsError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.max_candidates is not None and not self.select:
            raise KltsError("max_candidates needs select")
        if self.judge not in (None, DEFAULT_MODEL) and not self.uses_judge:
            raise KltsError("judge needs select or cite")
        if (self.max_candidates or math.inf) < self.num_samples:
            raise KltsError(f"max_candidates ({self.max_candidates}) is less than num_samples ({self.num_samples})")


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Setting))
OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


def split_keywords(keywords: dict[str, Any]) -> tuple[dict[str, Any], Options]:
    """Splits `generate`'s keywords into the arguments of a `Setting`, and the run's `Options`."""
    for name in keywords.keys() - {*SETTING_NAMES, *OPTION_NAMES, "converter"}:
        raise make_unknown_name_error("setting", name, [*SETTING_NAMES, *OPTION_NAMES, "converter"])
    setting = {name: keywords[name] for name in SETTING_NAMES if name in keywords}
    if keywords.get("converter") is not None:
        setting["guide"] = find_guide(setting.get("guide", Setting.guide), keywords["converter"])
    if keywords.get("select") and "guide" not in setting:
        setting = SELECTION_DEFAULTS | setting
    return setting, Options(**{name: keywords[name] for name in OPTION_NAMES if name in keywords})


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise KltsError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}")
    return int(value)
