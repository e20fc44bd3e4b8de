import jax
import numpy as np
import optax
import oracle
import pytest
from safetensors.numpy import load_file
from scipy import special

import klts
from klts.training import data, step

TRAINING_KEYWORDS = {
    "steps": 6,
    "batch_size": 2,
    "accumulate": 1,
    "learning_rate": 0.01,
    "save_every": 2,
    "source_dropout": 0.5,
}
TRAINING_KEYWORDS |= {"template": "{{ source[:8] }} {{ query }}"}
PAIRS = [([5, 6, 7, 8], [9, 10, 11]), ([12, 0], [13]), ([3, 4, 5], [0, 1])]


def test_each_epoch_takes_every_example_and_drops_the_stated_fraction():
    chosen, dropped = map(
        np.concatenate, zip(*(data.select_examples(50, i, 20, 0.3, 0) for i in range(100)), strict=True)
    )
    assert sorted(chosen[:50]) == sorted(chosen[50:100]) == list(range(50))
    assert chosen[:50].tolist() != chosen[50:100].tolist()
    assert dropped.mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("family", ["t5-1.1", "llama3"])
def test_the_loss_is_the_targets_likelihood_and_accumulating_changes_nothing(family, get_sampler):
    sampler, optimizer = get_sampler(family), optax.sgd(0.1)
    log_probs = [
        special.log_softmax(oracle.forward(sampler.model, sampler.params, [p], [t + [0] * (3 - len(t))])[0], -1)
        for p, t in PAIRS
    ]
    expected = -sum(lp[range(len(t)), t].sum() for lp, (_, t) in zip(log_probs, PAIRS, strict=True)) / 6

    def train(rows):
        params = jax.tree.map(jax.numpy.copy, sampler.params)
        state = step.TrainState(params, optimizer.init(params))
        batches = data.iter_batches(sampler.model, PAIRS, rows)
        gradients = step.accumulate_gradients(params, sampler.model, batches)
        return step.apply_gradients(state, gradients, optimizer), gradients.mean_loss

    (complete, loss), (in_parts, _) = train(3), train(2)
    assert loss == pytest.approx(expected, abs=1e-4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), complete.params, in_parts.params)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: bool((a != b).any()), complete.params, sampler.params)))


def test_an_interrupted_run_ends_as_an_uninterrupted_one(get_model_directory, records, tmp_path):
    model, first, second = get_model_directory("t5-1.1"), tmp_path / "first", tmp_path / "second"
    history = klts.finetune(model, records, first, **TRAINING_KEYWORDS)
    assert [entry["step"] for entry in history] == [0, 2, 4, 6]
    assert history[-1]["validation_loss"] < history[0]["validation_loss"] - 0.5

    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        klts.finetune(model, records, second, progress=interrupt, **TRAINING_KEYWORDS)
    stored, original = load_file(second / "training.checkpoint"), load_file(model / "model.safetensors")
    head, down = original["lm_head.weight"], original["encoder.block.0.layer.1.DenseReluDense.wo.weight"]
    for part, shape in [("['head']", head.shape), ("['encoder']['0']['down']", down.T.shape)]:  # format 1
        assert [tensor.shape for name, tensor in stored.items() if part in name] == [shape] * 3
    with pytest.raises(klts.KltsError, match=r"source_dropout was 0\.5"):
        klts.finetune(model, records, second, **TRAINING_KEYWORDS | {"source_dropout": 0})
    steps = []
    assert (
        klts.finetune(model, records, second, progress=lambda done, total: steps.append(done), **TRAINING_KEYWORDS)
        == history
    )
    assert steps[0] == 3
    assert (second / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()
    assert klts.Sampler.from_pretrained(second).generate(records[0], max_new_tokens=12)[0].token_ids


def test_refusals_come_before_anything_is_written(get_model_directory, records, tmp_path):
    model = get_model_directory("t5-1.1")
    with pytest.raises(klts.KltsError, match="example 13: field 'reference' is missing"):
        klts.finetune(model, [*records, {"source": "s"}], tmp_path)
    with pytest.raises(klts.KltsError, match="source_dropout must be between 0 and 1"):
        klts.finetune(model, records, tmp_path, source_dropout=10)
    with pytest.raises(klts.KltsError, match="the same file"):
        klts.finetune(model, records, model, overwrite=True)
    assert not list(tmp_path.iterdir())
