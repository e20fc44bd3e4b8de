"""T5X models that sample with guidance. Parameters, training and scoring are the base classes'."""

from typing import Any

from t5x import models

from klts.errors import KltsError
from klts.t5x.guidance import Guidance
from klts.t5x.prediction import Guided, GuidedDecoderOnly, GuidedEncoderDecoder


class GuidedEncoderDecoderModel(GuidedEncoderDecoder, models.EncoderDecoderModel):
    """Takes `EncoderDecoderModel`'s arguments, and `guidance` in place of `decode_fn`."""


class GuidedDecoderOnlyModel(GuidedDecoderOnly, models.DecoderOnlyModel):
    """Takes `DecoderOnlyModel`'s arguments, and `guidance` in place of `decode_fn`."""


def guided(
    model: Any, guidance: Guidance | None = None, share_memory: bool | None = None, measure: bool = False
) -> Any:
    """Returns a guided copy of `model`, which keeps whatever else its class overrides.

    Args:
      model: a T5X `EncoderDecoderModel` or `DecoderOnlyModel`.
      guidance: how to decode. None is the defaults.
      share_memory: as for `Guided`.
      measure: as for `GuidedFeatureConverter`; for finite data sets, as in inference and evaluation.
    """
    if isinstance(model, Guided):
        guided_class = type(model)
    elif isinstance(model, models.EncoderDecoderModel | models.DecoderOnlyModel):
        mixin = GuidedDecoderOnly if isinstance(model, models.DecoderOnlyModel) else GuidedEncoderDecoder
        guided_class = type(f"Guided{type(model).__name__}", (mixin, type(model)), {})
    else:
        raise KltsError(f"guidance needs an EncoderDecoderModel or a DecoderOnlyModel, not {type(model).__name__}")
    copy: Any = object.__new__(guided_class)
    vars(copy).update(vars(model))
    copy.set_guidance(guidance, share_memory, measure)
    return copy
