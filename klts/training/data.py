"""Training batches. Each depends only on the seed and the step, so a resumed run sees the same ones."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from klts.buckets import round_up_to_bucket
from klts.generation_stats import TRUNCATION_NOTICE, format_count
from klts.models.base import Model
from klts.sampler import Sampler
from klts.text.examples import Example
from klts.text.prompts import TokenizedText
from klts.training.config import TrainingConfig

_LOG = logging.getLogger("klts")


class TokenizedExample(NamedTuple):
    ids: list[int]
    ids_without_source: list[int]
    target: list[int]


class TrainingBatch(NamedTuple):
    prompts: Int[np.ndarray, "b s"]
    lengths: Int[np.ndarray, " b"]
    inputs: Int[np.ndarray, "b t"]
    targets: Int[np.ndarray, "b t"]
    weights: Float[np.ndarray, "b t"]


def tokenize_examples(examples: list[Example], sampler: Sampler, config: TrainingConfig) -> list[TokenizedExample]:
    """Builds the prompts of `generate` and the targets, and logs how many of each were truncated."""
    tokenizer, options = sampler.tokenizer, config.build_options()
    if options.max_input_tokens is None and sampler.model.is_encoder_decoder:
        # Training keeps every layer's attention scores, so its default is shorter than that of generation.
        options = dataclasses.replace(options, max_input_tokens=sampler.model.max_positions)
    prompt_builder = sampler.requests.create_prompt_builder(options)
    chat_format = prompt_builder.chat_format if prompt_builder.style == "chat" else None
    end_of_turn = tokenizer.encode(chat_format.format_end_of_turn(), add_special_tokens=False) if chat_format else []
    end = [token for token in (*end_of_turn, *sampler.end_ids) if token in sampler.end_ids][:1]

    tokenized, truncated_prompt_count, truncated_target_count = [], 0, 0
    for example in examples:
        prompt = prompt_builder.build(example)
        text = TokenizedText(example.references[0], tokenizer, config.max_target_tokens).get_text()
        # A base model continues after a colon. A truncated target has no end token.
        target = tokenizer.encode(" " * (prompt_builder.style == "completion") + text, add_special_tokens=False) + end
        if tokenizer.unknown_token_id in target[: config.max_target_tokens]:
            unknown = [c for c in dict.fromkeys(text) if tokenizer.unknown_token_id in tokenizer.encode(c)]
            problem = f"has characters that the model cannot write ({' '.join(unknown[:10])})"
            raise example.make_error("reference", f"{problem}; remove them, or use a model with a larger vocabulary")
        tokenized.append(TokenizedExample(prompt.ids, prompt.ids_without_source, target[: config.max_target_tokens]))
        truncated_prompt_count += bool(prompt.source_tokens_dropped or prompt.history_turns_dropped)
        truncated_target_count += len(target) > config.max_target_tokens
    if truncated_prompt_count:
        _LOG.warning(f"{format_count(truncated_prompt_count, 'example')} {TRUNCATION_NOTICE}")
    if truncated_target_count:
        _LOG.warning(f"{format_count(truncated_target_count, 'example')} had a reference over --max-target-tokens")
    return tokenized


def select_examples(
    example_count: int, step: int, size: int, source_dropout: float, seed: int
) -> tuple[Int[np.ndarray, " size"], Bool[np.ndarray, " size"]]:
    """Returns the example indices of `step`, from a new permutation each epoch, and which lose their source."""
    epochs, offsets = np.divmod(np.arange(step * size, (step + 1) * size), example_count)
    orders = {e: np.random.default_rng([seed, 0, e]).permutation(example_count) for e in set(epochs.tolist())}
    indices = np.array([orders[epoch][offset] for epoch, offset in zip(epochs, offsets, strict=True)])
    return indices, np.random.default_rng([seed, 1, step]).random(size) < source_dropout


def iter_batches(model: Model, pairs: Sequence[tuple[list[int], list[int]]], row_count: int) -> Iterator[TrainingBatch]:
    """Batches (prompt, target) pairs by length. The last batch is padded with rows of weight 0."""
    ordered = sorted(pairs, key=lambda pair: len(pair[0]))
    for start in range(0, len(ordered), row_count):
        group = ordered[start : start + row_count]
        prompt_length, target_length = (round_up_to_bucket(max(len(pair[i]) for pair in group), 2) for i in (0, 1))
        batch = TrainingBatch(
            prompts=np.zeros((row_count, prompt_length), np.int32),
            lengths=np.zeros(row_count, np.int32),
            inputs=np.zeros((row_count, target_length), np.int32),
            targets=np.zeros((row_count, target_length), np.int32),
            weights=np.zeros((row_count, target_length), np.float32),
        )
        for row, (prompt, target) in enumerate(group):
            prefill_ids, first_token = model.split_prompt(prompt)
            batch.prompts[row, : len(prefill_ids)], batch.lengths[row] = prefill_ids, len(prefill_ids)
            batch.inputs[row, : len(target)] = [first_token, *target[:-1]]
            batch.targets[row, : len(target)], batch.weights[row, : len(target)] = target, 1
        yield batch
