"""The state of a request and of each of its samples."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from klts.engine.pages import PAGE_SIZE, PagedPrompt, PageKey

if TYPE_CHECKING:  # the scheduler must not import JAX
    from klts.config import Options, Setting
    from klts.text.examples import Example
    from klts.text.prompts import Prompt


class Status(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    ABORTED = enum.auto()


MAX_EXCLUDED_TOKENS = 16


class Branch(NamedTuple):
    """Makes a response start with `prefix`, and go on with none of `excluded_tokens`."""

    prefix: tuple[int, ...] = ()
    excluded_tokens: tuple[int, ...] = ()  # at most `MAX_EXCLUDED_TOKENS`


@dataclasses.dataclass(eq=False, kw_only=True)
class Sequence:
    """One sample of one example at one setting."""

    example: Example
    prompt: Prompt
    setting: Setting  # with its sigma resolved
    options: Options  # with its lengths resolved
    sample_index: int
    metadata: dict[str, Any]  # the output's `settings`
    random_key: bytes
    branch: Branch = Branch()  # noqa: RUF009
    source_bias: float = 0.0  # in nats; like `branch`, it applies only with `options.select`
    is_streaming: bool = False
    status: Status = Status.WAITING
    finish_reason: str | None = None
    token_ids: list[int] = dataclasses.field(default_factory=list)
    token_stats: Any = None  # an array with a row for each field of `TokenStats`, and a column for each token

    @property
    def max_new_tokens(self) -> int:
        return self.options.max_new_tokens or 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return self.options.stop + self.prompt.stops


@dataclasses.dataclass(eq=False)
class SequenceGroup:
    """Sequences of one request and one guide, which share the KV cache of their prompts."""

    request_id: Hashable
    guide: Hashable
    prompts: list[PagedPrompt]  # what to prefill for each stream that the guide reads
    first_tokens: list[int]  # the first input of the decode loop, for each stream
    sequences: list[Sequence]
    siblings: list[Sequence] = dataclasses.field(default_factory=list)  # of the same prompt; a source of drafts
    partition: int = 0  # which of its guide's concurrent batches it joins

    @property
    def batch_key(self) -> Hashable:
        return self.guide, self.partition

    @functools.cached_property
    def page_offsets(self) -> dict[PageKey, int]:
        """Each page's token offset in a slot. The streams share equal pages, so equal prompts give a KL of 0."""
        keys = dict.fromkeys(key for prompt in self.prompts for key in prompt.page_keys)
        return {key: PAGE_SIZE * index for index, key in enumerate(keys)}

    @property
    def prompt_token_count(self) -> int:
        return PAGE_SIZE * len(self.page_offsets)
