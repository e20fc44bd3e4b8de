"""The preprocessors and feature converters, on real seqio."""

import functools

import numpy as np
import pytest

seqio = pytest.importorskip("seqio", reason="seqio is not installed")

import tensorflow as tf  # noqa: E402

from klts import KltsError  # noqa: E402
from klts.t5x import preprocessors  # noqa: E402
from klts.t5x.converters import GuidedDecoderFeatureConverter, GuidedEncDecFeatureConverter  # noqa: E402
from klts.t5x.features import split_marked  # noqa: E402
from klts.t5x.marked_tasks import trim_source_first  # noqa: E402

FEATURES = dict.fromkeys(["inputs", "targets"], seqio.Feature(seqio.PassThroughVocabulary(50, eos_id=1)))


def dataset(**columns):
    ragged = {name: tf.ragged.constant(rows, tf.int32) for name, rows in columns.items()}
    return tf.data.Dataset.from_tensor_slices(ragged).map(lambda row: row)


def rows(ds):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in ds.as_numpy_iterator()]


@pytest.mark.parametrize(
    ("marked", "limit", "inputs", "without_source"),
    [
        ([5, 6, -7, -8, 9, 1], None, [5, 6, 7, 8, 9, 1], [5, 6, 9, 1]),
        ([5, -7, -8, 1], None, [5, 7, 8, 1], [5, 1]),
        ([-3, 5, -7, 6, -8, 1], None, [3, 5, 7, 6, 8, 1], [5, 6, 1]),
        ([-7, -8, 1], None, [7, 8, 1], [1]),
        ([-7, -8, -1], None, [7, 8, 1], [1]),
        ([-3, -4, 5, -7, -8, 9, 1], 5, [3, 4, 5, 9, 1], [5, 9, 1]),
        ([3, 4, 5, 6, 1], 3, [3, 4, 1], [3, 4, 1]),
    ],
)
def test_negative_ids_mark_the_source(marked, limit, inputs, without_source):
    split = split_marked({"inputs": tf.constant(marked)}, 1, limit)
    assert (split["inputs"].numpy().tolist(), split["inputs_without_source"].numpy().tolist()) == (
        inputs,
        without_source,
    )


def test_a_question_is_never_cut():
    with pytest.raises(tf.errors.InvalidArgumentError, match="even without its source"):
        split_marked({"inputs": tf.constant([-3, 4, 5, 6, 1])}, 1, 3)
    ds = dataset(inputs=[[-3, 4, 5, 1]], targets=[[1]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="raise the length of inputs_without_source"):
        rows(GuidedEncDecFeatureConverter(pack=False)(ds, {"inputs": 6, "inputs_without_source": 2, "targets": 2}))


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("converter_class", "base_class"),
    [
        (GuidedEncDecFeatureConverter, seqio.EncDecFeatureConverter),
        (GuidedDecoderFeatureConverter, seqio.DecoderFeatureConverter),
    ],
)
def test_converters_add_one_feature_to_the_base_features(converter_class, base_class, pack):
    targets, lengths = [[4, 1], [1]], {"inputs": 8, "targets": 3}
    converter = converter_class(pack=pack, measure=True)
    actual = rows(converter(dataset(inputs=[[5, -7, -8, 9, 1], [-3, 1]], targets=targets), lengths))
    if not pack:
        assert [row.pop("input_tokens_without_source") for row in actual] == [[5, 9, 1], [1, 0, 0]]
    assert actual == rows(base_class(pack=pack)(dataset(inputs=[[5, 7, 8, 9, 1], [3, 1]], targets=targets), lengths))


def test_a_feature_of_its_own_keeps_its_own_length():
    ds = dataset(inputs=[[5, 6, 7, 1]], inputs_without_source=[[9, 1]], targets=[[1]])
    converter, lengths = (
        GuidedEncDecFeatureConverter(pack=False),
        {"inputs": 6, "inputs_without_source": 3, "targets": 2},
    )
    [row] = rows(converter(ds, lengths))
    assert row["input_tokens_without_source"] == [9, 1, 0]
    assert {name: len(value) for name, value in row.items()} == converter.get_model_feature_lengths(lengths)


def test_an_existing_task_loses_source_and_not_its_question():
    def source(split, shuffle_files, seed=None):
        return dataset(inputs=[[-3, -4, -5, -6, 8, 9]], targets=[[4, 5, 6]])

    steps = [seqio.preprocessors.append_eos_after_trim]
    task = seqio.TaskRegistry.add("klts_test_marked", seqio.FunctionDataSource(source, ["test"]), FEATURES, steps)
    read = functools.partial(task.get_dataset, {"inputs": 5, "targets": 3}, "test", shuffle=False)
    assert rows(read())[0]["inputs"] == [-3, -4, -5, -6, 1]
    assert trim_source_first(trim_source_first(task.name)) == task.name
    assert rows(read()) == [{"inputs": [3, 4, 8, 9, 1], "inputs_without_source": [8, 9, 1], "targets": [4, 5, 1]}]


def test_source_dropout_swaps_a_seeded_fraction_anew_each_epoch():
    ds = dataset(inputs=[[5, 6, 1]] * 500, inputs_without_source=[[1]] * 500).repeat(2)

    def dropped(rate):
        with seqio.map_seed_manager(7):
            return np.array([row["inputs"] == [1] for row in rows(preprocessors.drop_source(ds, rate=rate))])

    some = dropped(0.2)
    assert 0.16 < some.mean() < 0.24
    assert (some == dropped(0.2)).all() and (some[:500] != some[500:]).any()
    assert dropped(1).all() and not dropped(0).any()
    with pytest.raises(KltsError, match="between 0 and 1"):
        dropped(1.5)


@pytest.mark.parametrize("lengths", [{}, {"inputs_without_source": 4}])
def test_a_task_that_marks_no_source_is_refused(lengths):
    converter = GuidedEncDecFeatureConverter(pack=False, measure=True, require_source=True)
    lengths = {"inputs": 4, "targets": 2} | lengths
    with pytest.raises(KltsError, match="no example of this task marks a source"):
        converter(dataset(inputs=[[5, 6, 1]], targets=[[1]]), lengths)
    assert len(rows(converter(dataset(inputs=[[5, 1], [-5, 1]], targets=[[1], [1]]), lengths))) == 2
