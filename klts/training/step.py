"""The loss, and one optax step over several batches."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from klts.models.base import Model
from klts.training.data import TrainingBatch


class TrainState(NamedTuple):
    """Its field names are part of the tensor names in a stored checkpoint."""

    params: PyTree
    optimizer: optax.OptState


class Gradients(NamedTuple):
    total: PyTree  # summed over tokens
    token_count: float
    mean_loss: float


def make_optimizer(learning_rate: float, steps: int) -> optax.GradientTransformation:
    """Adam with clipping. The rate rises over the first tenth of the steps and then falls to 0."""
    warmup = max(steps // 10, 1)
    schedule = optax.warmup_cosine_decay_schedule(learning_rate / warmup, learning_rate, warmup, steps + 1)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


def compute_summed_loss(params: PyTree, model: Model, batch: TrainingBatch) -> Float[Array, ""]:
    """The targets' negative log-likelihood. It is compiled by the layer, so a new length costs little."""
    prompts, lengths, inputs, targets, weights = (model.block.backend.shard(x, "data") for x in batch)
    logits = model.forward(params, model.prefill(params, prompts, lengths), lengths, inputs)
    return _sum_cross_entropy(logits, targets, weights)


def compute_mean_loss(params: PyTree, model: Model, batches: Iterable[TrainingBatch]) -> float:
    """Per target token."""
    sums = [(float(compute_summed_loss(params, model, batch)), float(batch.weights.sum())) for batch in batches]
    return sum(loss for loss, _ in sums) / sum(tokens for _, tokens in sums)


def accumulate_gradients(params: PyTree, model: Model, batches: Iterable[TrainingBatch]) -> Gradients:
    """Sums over target tokens, so the result does not depend on how a step is split into batches."""
    total, loss, token_count = None, 0.0, 0.0
    for batch in batches:
        value, gradients = jax.value_and_grad(compute_summed_loss)(params, model, batch)
        total = gradients if total is None else _add_gradients(total, gradients)
        loss, token_count = loss + float(value), token_count + float(batch.weights.sum())
    return Gradients(total, token_count, loss / token_count)


@jax.jit
def _sum_cross_entropy(
    logits: Float[Array, "b t vocab"], targets: Int[Array, "b t"], weights: Float[Array, "b t"]
) -> Float[Array, ""]:
    return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()


@functools.partial(jax.jit, donate_argnums=0)
def _add_gradients(total: PyTree, gradients: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, total, gradients)


@functools.partial(jax.jit, static_argnums=2, donate_argnums=0)
def apply_gradients(state: TrainState, gradients: Gradients, optimizer: optax.GradientTransformation) -> TrainState:
    mean_gradients = jax.tree.map(lambda total: total / gradients.token_count, gradients.total)
    updates, optimizer_state = optimizer.update(mean_gradients, state.optimizer)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state)
