"""umT5, which is also T5X's scalable network."""

import dataclasses

from klts.models.t5 import T5


@dataclasses.dataclass(frozen=True, kw_only=True)
class UmT5(T5):
    """T5 with a position bias for each layer."""

    def get_bias_path(self, stack: str, layer_index: int) -> str:
        return f"{stack}_bias_{layer_index}"
