"""A loaded model with its tokenizer and batch planner, from which engines are created."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxtyping import PyTree

from klts.backend.compilation_cache import enable_compilation_cache
from klts.backend.config import BackendConfig
from klts.backend.memory import compute_kv_cache_budget
from klts.compat.model_files import find_model_files
from klts.config import validate_integer
from klts.defaults import DEFAULT_MODEL
from klts.engine.batch_planner import BatchLimits, BatchPlanner
from klts.engine.engine import Engine
from klts.engine.model_runner import ModelRunner
from klts.engine.output_processor import OutputProcessor
from klts.engine.pages import PageKey
from klts.engine.prefill_runner import Page
from klts.engine.prefix_cache import PrefixCache
from klts.engine.scheduler import Scheduler
from klts.models.hub import ModelFiles
from klts.models.loader import Checkpoint, resolve_dtype
from klts.models.tokenizer_loader import load_tokenizer
from klts.request_builder import RequestBuilder


class _Prefixes(NamedTuple):
    """The pages that pass from one engine to the next, with the weights that computed them."""

    params: PyTree
    cache: PrefixCache
    pages: dict[PageKey, Page]


class ModelRuntime:
    """What a `Sampler` and a judge both need of a model."""

    def __init__(
        self, files: ModelFiles, dtype: Any, backend: BackendConfig, kv_cache_bytes: int | None = None
    ) -> None:
        # bfloat16 would round a fine-tuned model's small updates away.
        self.dtype = resolve_dtype(dtype or ("float32" if files.is_finetuned else backend.default_dtype))
        self.files, self.backend, self._checkpoint = files, backend, Checkpoint(files, backend)
        self.model = self._checkpoint.model
        self.tokenizer, self.chat_format = load_tokenizer(files, self.model.vocab_size)
        end_ids = (self.tokenizer.eos_token_id, *files.get_end_ids())
        self.end_ids = tuple(dict.fromkeys(token for token in end_ids if token is not None))
        self.provenance = {"model": files.name, "revision": files.compute_revision(), "dtype": self.dtype.name}
        self.requests = RequestBuilder(self.model, self.tokenizer, self.chat_format, self.provenance)
        if kv_cache_bytes is None:
            weight_bytes = self.dtype.itemsize * sum(weight.size for weight in self.model.get_weights().values())
            kv_cache_bytes = compute_kv_cache_budget(backend, weight_bytes)
        self.planner = BatchPlanner(
            self.model, self.dtype.itemsize, validate_integer("kv_cache_bytes", kv_cache_bytes, 0, 2**50)
        )
        self._idle_prefixes: collections.deque[_Prefixes] = collections.deque(maxlen=1)
        enable_compilation_cache()

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        vocabulary: str | Path | None = None,
        dtype: Any = None,
        shard_weights: bool | int = False,
        kv_cache_bytes: int | None = None,
        lazy: bool = False,
    ) -> Self:
        """Loads a model.

        Args:
          model: a Hugging Face name, or the path or URL of a directory or a T5X checkpoint.
          revision: a branch, tag or commit on the hub.
          vocabulary: a T5X checkpoint's SentencePiece model, unless it is beside it or named in its gin file.
          dtype: of the weights. None is float32 on a CPU and bfloat16 elsewhere.
          shard_weights: True shards the weights over all local devices, and a number over that many. Batches are
            sharded over the remaining devices.
          kv_cache_bytes: the memory for the KV caches of running batches, over all devices. None is a third of what
            the weights leave free. A batch always has at least one slot.
          lazy: reads the weights on first use, so that input can be validated first.
        """
        dtype = dtype and resolve_dtype(dtype)  # refused before a download
        sampler = cls(
            find_model_files(model, revision, vocabulary), dtype, BackendConfig.detect(shard_weights), kv_cache_bytes
        )
        if not lazy:
            _ = sampler.params
        return sampler

    @functools.cached_property
    def params(self) -> PyTree:
        return self._checkpoint.load_params(self.dtype)

    @contextlib.contextmanager
    def create_engine(
        self, batch_size: int | None = None, draft_length: int | None = None, planner: BatchPlanner | None = None
    ) -> Iterator[Engine]:
        """Provides an idle engine, whose batches have at most `batch_size` slots.

        With the default `planner`, it takes over the prompts that the previous engine prefilled last.
        """
        prefixes = _Prefixes(self.params, PrefixCache(planner or self.planner, keeps_last_prompts=not planner), {})
        with contextlib.suppress(IndexError):  # `pop` is atomic, so concurrent engines never share them
            if not planner and (idle := self._idle_prefixes.pop()).params is self.params:
                prefixes = idle
        planner = planner or self.planner
        runner = ModelRunner(self.model, self.params, self.end_ids, planner.costs, prefixes.pages)
        scheduler = Scheduler(planner, BatchLimits(batch_size, draft_length), prefixes.cache)
        with contextlib.closing(runner):
            yield Engine(scheduler, runner, OutputProcessor(self.tokenizer, self.end_ids))
        # An exception skips this, since it can leave pages that were planned but not computed.
        runner.prefill_runner.release(prefixes.cache.release_pages([]))
        if prefixes.pages:
            self._idle_prefixes.append(prefixes)

    def clear_prefix_cache(self) -> None:
        """Frees the KV cache of the last prompts, so that the next call prefills all of its own."""
        self._idle_prefixes.clear()
