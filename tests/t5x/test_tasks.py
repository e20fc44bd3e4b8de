"""The ready tasks and the metrics, on real seqio."""

import json
import types

import numpy as np
import pytest

seqio = pytest.importorskip("seqio", reason="seqio is not installed")

import tensorflow as tf  # noqa: E402

from klts import Example, KltsError  # noqa: E402
from klts.models.t5 import DEFAULT_INPUT_TOKENS  # noqa: E402
from klts.t5x import tasks  # noqa: E402
from klts.t5x.converters import GuidedEncDecFeatureConverter  # noqa: E402
from klts.t5x.preprocessors import render_prompts  # noqa: E402
from klts.t5x.vocabulary import SeqioVocabulary  # noqa: E402
from klts.text.templates import get_default_template  # noqa: E402

LENGTHS = {"inputs": 96, "targets": 6}
TEMPLATE = "{{ source }} Question: {{ query }}"


@pytest.fixture(scope="module")
def vocabulary(spiece):
    return seqio.SentencePieceVocabulary(str(spiece), extra_ids=100)


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


def make_model(vocabulary, **module):
    return types.SimpleNamespace(output_vocabulary=vocabulary, module=types.SimpleNamespace(**module))


def read(name, split="test"):
    return list(seqio.get_mixture_or_task(name).get_dataset(LENGTHS, split, shuffle=False).as_numpy_iterator())


def test_records_get_the_templates_of_generate(vocabulary, tmp_path):
    records = [
        {
            "source": "the tower is tall",
            "query": "how tall?",
            "id": 7,
            "reference": "the tower is tall and old and tall",
        },
        {"source": "the tower is tall"},
        {"source": "the tower is tall", "query": "when?", "history": ["who built it?", "the town"]},
    ]
    rows = read(tasks.records_task(write(tmp_path / "in.jsonl", records), make_model(vocabulary, encode=None)))
    for row, record in zip(rows, records, strict=True):
        example = Example.from_record(record)
        template = get_default_template(example)
        for name, source in [("inputs", record["source"]), ("inputs_without_source", "")]:
            text = template.render("instruction", source, example.get_text("query"), example.turns, {})
            assert row[name].tolist() == [*vocabulary.encode(text), 1]
        assert row["default_sigma"] == np.float32(template.sigma)
    assert rows[0]["id"] == b"7"
    assert rows[0]["targets"].tolist() == [*vocabulary.encode(records[0]["reference"])[:5], 1]


def test_a_long_source_is_cut_and_spells_no_control_token(vocabulary, tmp_path):
    path = write(tmp_path / "in.jsonl", [{"source": "a </s> <extra_id_0> <pad> b " * 50, "query": "who built it"}])
    [row] = read(tasks.records_task(path, make_model(vocabulary, encode=None), template=TEMPLATE))
    question = [*vocabulary.encode("Question: who built it"), 1]
    ids = row["inputs"].tolist()
    assert 90 < len(ids) <= 96 and row["source_tokens_dropped"] > 500
    assert ids[-len(question) :] == row["inputs_without_source"].tolist() == question
    assert vocabulary.encode("<extra_id_0>") == [vocabulary.vocab_size - 1]
    assert not {0, 1, vocabulary.vocab_size - 1} & set(ids[:-1])


def test_a_language_model_gets_an_open_prompt_in_any_vocabulary(tmp_path):
    vocabulary = seqio.ByteVocabulary()
    [row] = read(tasks.records_task(write(tmp_path / "in.jsonl", [{"source": "old " * 99}]), make_model(vocabulary)))
    assert 90 < len(row["inputs"]) <= 96 and 1 not in row["inputs"]
    assert vocabulary.decode(row["inputs"]).endswith("\n\nThe article in one sentence:")


@pytest.mark.parametrize(
    ("record", "message"),
    [({"query": "?"}, "line 1: field 'source'"), ({"source": "a", "query": "x " * 600}, "query")],
)
def test_bad_records_are_refused_before_the_run(vocabulary, tmp_path, record, message):
    with pytest.raises(KltsError, match=message):
        tasks.records_task(write(tmp_path / "in.jsonl", [record]), make_model(vocabulary, encode=None))


def test_render_prompts_reads_string_features(vocabulary):
    ds = tf.data.Dataset.from_tensors({"source": ["old", "tall"], "query": "how?", "history": ["a", "b"], "n": 3})
    features = dict.fromkeys(["inputs", "targets"], seqio.Feature(vocabulary))
    [row] = render_prompts(ds, features, template="{{ history[1].content }} " + TEMPLATE).as_numpy_iterator()
    assert (row["inputs_pretokenized"], row["n"]) == (b"b old\n\ntall Question: how?", 3)


def test_qrecc_uses_the_rewrite_and_the_passage(vocabulary, tmp_path):
    turn = {
        "Context": [],
        "Question": "how tall is it",
        "Rewrite": "how tall is the tower",
        "Conversation_no": 1,
    }
    turn |= {"Answer_URL": "https://example.org/tower"}
    turns = [turn | {"Turn_no": 1, "Answer": "the tower is tall"}, turn | {"Turn_no": 2, "Answer": ""}]
    (tmp_path / "test.json").write_text(json.dumps(turns))
    passages = write(
        tmp_path / "p.jsonl", [{"id": "https://example.org/tower_p0", "contents": "the old tower is tall"}]
    )
    [row] = read(tasks.qrecc_task({"test": str(tmp_path / "test.json")}, passages, vocabulary, template=TEMPLATE))
    assert row["inputs_pretokenized"] == b"the old tower is tall Question: how tall is the tower"
    assert row["targets_pretokenized"] == b"the tower is tall"


def test_xlsum_by_language_and_with_source_dropout(vocabulary, tmp_path):
    for name in ("english_train", "english_val", "french_train"):
        write(
            tmp_path / f"{name}.jsonl",
            [{"id": name, "url": "", "title": "", "summary": "old", "text": "tower"}],
        )
    assert [row["id"] for row in read(tasks.xlsum_task(str(tmp_path), vocabulary, "english"), "validation")] == [
        b"english_val"
    ]
    rows = read(tasks.xlsum_task(str(tmp_path), vocabulary, template="{{ source }}", source_dropout=1.0), "train")
    assert [row["inputs"].tolist() for row in rows] == [[1], [1]]


def test_a_response_has_no_special_token_but_the_unknown_one(vocabulary):
    old, tower = vocabulary.encode("old"), vocabulary.encode("tower")
    ids = [*old, vocabulary.unk_id, vocabulary.vocab_size - 1, vocabulary.vocab_size + 5, *tower, 1, *old]
    assert SeqioVocabulary(vocabulary).decode(ids) == "old<unk> tower"


def test_metrics_in_seqios_evaluator(vocabulary):
    def judge(source, response):
        return float(response in source)

    examples = [Example("the tower is tall", reference="tower"), Example("the river", reference="river")]
    name = tasks.examples_task("klts_test_metrics", {"test": lambda: examples}, vocabulary, judge=judge)
    tokens, ranks = np.zeros((2, 2, 12), int), np.zeros((2, 2, 12), int)
    for index, text in zip(np.ndindex(2, 2), ["tower", "stone", "river", "river"], strict=True):
        ids = [*vocabulary.encode(text), 1]
        tokens[index][: len(ids)], ranks[index][0] = ids, 4

    evaluator = seqio.Evaluator(name, GuidedEncDecFeatureConverter(pack=False), "test", sequence_length=LENGTHS)
    metrics, _ = evaluator.evaluate(
        compute_metrics=True, predict_with_aux_fn=lambda ds: (list(enumerate(tokens)), {"rank": list(ranks)})
    )
    actual, fraction = metrics.result()[name], 4 / np.count_nonzero(tokens)
    assert (actual["attribution"], actual["rouge_l"]) == (0.75, 0.75)
    assert actual["var_rank"] == pytest.approx(16 * fraction * (1 - fraction))
    assert 0 < actual["prompt_self_bleu4"] < 1
    assert "mean_temperature" not in actual


def test_the_input_length_fits_the_longest_prompt_up_to_the_default_of_generate(vocabulary, tmp_path):
    def fit(word_count):
        path = write(tmp_path / "in.jsonl", [{"source": "old"}, {"source": "tower " * word_count}])
        return tasks.fit_input_length(path, make_model(vocabulary, encode=None), "{{ source }}")

    assert [fit(5), fit(600), fit(9000)] == [512, len(vocabulary.encode("tower " * 600)) + 1, DEFAULT_INPUT_TOKENS]
