"""What generation returns."""

import dataclasses
import math
from typing import Any

import numpy as np

from klts.text.examples import Example
from klts.text.fields import rename_conflicting_fields
from klts.views.html import render_samples

LARGEST_KL = float(np.finfo(np.float32).max)  # stands for an infinite KL in JSON
PER_TOKEN_FIELDS = ("token_ids", "tokens", "kl", "temperature", "rank", "log_prob")
_OPTIONAL_FIELDS = {"attribution": ["select", "cite"], "sentences": ["cite"]}
_OPTIONAL_FIELDS |= {name: ["select"] for name in ("accepted", "rejection", "candidate")}


@dataclasses.dataclass(frozen=True)
class Sample:
    """One response. The per-token lists include the closing end token."""

    example: Example = dataclasses.field(repr=False)
    sample: int
    response: str
    finish_reason: str | None  # eos, stop, length or error; None while it is being streamed
    source_tokens_dropped: int
    history_turns_dropped: int
    settings: dict[str, Any] = dataclasses.field(repr=False)
    token_ids: list[int] = dataclasses.field(repr=False)
    tokens: list[str] = dataclasses.field(repr=False)
    kl: list[float | None] = dataclasses.field(repr=False)  # None where no second stream ran
    temperature: list[float] = dataclasses.field(repr=False)
    rank: list[int] = dataclasses.field(repr=False)
    log_prob: list[float] = dataclasses.field(repr=False)
    # These are None, and absent from a record, without the options that `_OPTIONAL_FIELDS` names.
    attribution: float | None = None
    accepted: bool | None = None
    rejection: str | None = dataclasses.field(default=None, repr=False)
    candidate: dict[str, Any] | None = dataclasses.field(default=None, repr=False)
    sentences: list[dict[str, Any]] | None = dataclasses.field(default=None, repr=False)

    def get_outputs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in get_output_fields(self.settings)}

    def get_json_outputs(self) -> dict[str, Any]:
        """Returns the output fields as strict JSON, in which `LARGEST_KL` stands for infinity."""
        outputs = self.get_outputs()
        for name in ("kl", "temperature", "log_prob"):
            outputs[name] = [math.copysign(LARGEST_KL, x) if x and math.isinf(x) else x for x in outputs[name]]
        return outputs

    def record(self) -> dict[str, Any]:
        """Returns the output record: the input's fields and then the output fields, as strict JSON."""
        return get_passthrough_fields(self.example, self.settings) | self.get_json_outputs()

    def _repr_html_(self) -> str:
        return Samples([self])._repr_html_()


def get_output_fields(settings: dict[str, Any]) -> list[str]:
    names = [field.name for field in dataclasses.fields(Sample)[1:]]
    return [name for name in names if name not in _OPTIONAL_FIELDS or any(map(settings.get, _OPTIONAL_FIELDS[name]))]


def get_passthrough_fields(example: Example, settings: dict[str, Any]) -> dict[str, Any]:
    return rename_conflicting_fields(example.record(), get_output_fields(settings))


class Samples(list[Sample]):
    """A list that a notebook shows in colour."""

    def __add__(self, other: list[Any]) -> "Samples":  # type: ignore[override]
        return Samples([*self, *other])

    def _repr_html_(self) -> str:
        return render_samples((sample.record() for sample in self), "samples")
