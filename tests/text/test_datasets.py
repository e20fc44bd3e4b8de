import json

import pytest

from klts import KltsError
from klts.text.datasets import read_qrecc, read_xlsum

PAGE = "https://example.org/wiki/Vell"
ARCHIVED = f"http://web.archive.org/web/2019id_/{PAGE}"


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def passages(tmp_path):
    texts = ["Vell is an island.", "Its ferry leaves at seven."]
    return write_lines(tmp_path / "p.jsonl", [{"id": f"{ARCHIVED}_p{i}", "contents": t} for i, t in enumerate(texts)])


def test_qrecc_takes_the_rewrite_and_the_best_passage_and_counts_what_it_drops(tmp_path, passages):
    turn = {"Conversation_no": 3, "Turn_no": 2, "Context": ["Q", "A"], "Question": "When does it go?"}
    turn |= {
        "Rewrite": "When does the ferry go?",
        "Answer": "It leaves at seven.",
        "Answer_URL": f"{PAGE}#Ferry",
    }
    faults = [
        {"Answer": ""},
        {"Rewrite": ""},
        {"Answer_URL": "https://example.org/other"},
        {"Answer": "Nobody knows."},
    ]
    (tmp_path / "q.json").write_text(json.dumps([turn, *(turn | fault for fault in faults), turn | faults[0]]))
    [example], dropped = read_qrecc(tmp_path / "q.json", passages)
    assert example.record() == {
        "id": "3_2",
        "source": "Its ferry leaves at seven.",
        "query": "When does the ferry go?",
        "history": ["Q", "A"],
        "reference": "It leaves at seven.",
    }
    assert dropped == {"no_answer": 2, "no_rewrite": 1, "no_passage": 1, "unsupported": 1}


def test_the_scai_layout_names_its_passages_and_has_its_history_rebuilt(tmp_path, passages):
    turns = [
        {
            "Conversation_no": 1,
            "Turn_no": i + 1,
            "Truth_rewrite": f"Q{i}",
            "Truth_answer": answer,
            "Truth_passages": [f"{ARCHIVED}_p{i}"],
        }
        for i, answer in enumerate(["An island.", "At seven."])
    ]
    (tmp_path / "q.json").write_text(json.dumps(turns))
    examples, _ = read_qrecc(tmp_path / "q.json", passages)
    assert [(e.source, e.history) for e in examples] == [
        ("Vell is an island.", []),
        ("Its ferry leaves at seven.", ["Q0", "An island."]),
    ]


def test_xlsum_by_language_and_split(tmp_path):
    for name in ("chinese_simplified_val", "welsh_val", "welsh_train"):
        write_lines(tmp_path / f"{name}.jsonl", [{"id": "1", "url": "u", "title": "t", "summary": "s", "text": name}])
    assert [e.extra["language"] for e in read_xlsum(tmp_path)] == ["chinese_simplified", "welsh"]
    assert [(e.source, e.reference) for e in read_xlsum(tmp_path, "welsh", "train")] == [("welsh_train", "s")]
    with pytest.raises(KltsError, match="choose from chinese_simplified, welsh"):
        list(read_xlsum(tmp_path, "irish"))
