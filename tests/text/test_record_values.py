"""Records as pandas, datasets and chat logs write them."""

import gzip
import json

import fsspec
import numpy as np
import pandas as pd
import pytest

from klts import Example, KltsError, read_examples

RECORDS = [
    {"id": 1, "source": ["Café at 8", "15 seats"], "query": "When?"},
    {"id": 2, "source": ["b"], "query": "Why?"},
]


def read_file(path, content):
    path.write_text(content)
    return list(read_examples(path))


@pytest.mark.parametrize("to_cell", [np.array, lambda items: np.array(items, object), list, json.dumps])
def test_list_cells_keep_their_items_apart(to_cell, tmp_path):
    columns = {
        "source": ["The tram leaves at 8", "15 seats are kept for bikes. " * 4],
        "reference": ["eight", "8 o'clock"],
        "history": [["Hello", "Good day"], ["Is it late?", "No"]],
    }
    pd.DataFrame({name: [to_cell(items)] for name, items in columns.items()} | {"query": "When?"}).to_csv(
        tmp_path / "a.csv"
    )
    [example] = read_examples(tmp_path / "a.csv")
    assert {name: getattr(example, name) for name in columns} == columns


@pytest.mark.parametrize("cell", ["[array(['a', 'b'], dtype=object)]", "[Document(page_content='a')]", "['a' ... 'b']"])
def test_a_list_cell_that_cannot_be_parsed_is_refused_by_line(cell, tmp_path):
    with pytest.raises(KltsError, match="line 3: field 'source'"):
        read_file(tmp_path / "a.csv", f'source\nfine\n"{cell}"\n')


def test_missing_values_and_bytes_in_python(t5):
    prompt = t5.prompts(
        {"source": ["Café".encode()], "query": pd.NA, "history": pd.NaT}, template="{{ source }}|{{ query }}"
    )
    assert prompt.text == "Café|"
    assert Example(source=b"a", query=pd.NA).record() == {"source": "a"}
    assert Example.from_record({"source": "a", "day": pd.Timestamp(2020, 1, 2)}).extra == {"day": "2020-01-02 00:00:00"}


@pytest.mark.parametrize("source", [object(), {"a"}, b"\xff", [{"text": object()}]])
def test_other_types_are_not_converted_to_text(source):
    with pytest.raises(KltsError, match="field 'source' must be text"):
        Example.from_record({"source": source})


def test_a_dict_of_columns_is_refused(t5):
    with pytest.raises(KltsError, match="like a dict of columns"):
        t5.generate({"id": [1, 2, 3], "source": ["a", "b", "c"]})


@pytest.mark.parametrize("line_count", [1, 30])
@pytest.mark.parametrize("header", ["source,question", "notes,source"])
def test_a_table_inside_a_cell_is_not_the_header(header, line_count, tmp_path):
    table = "Data:\n| ID | Source | Query |" + "\n| 1 | Grant | 40 |" * line_count
    assert len(read_file(tmp_path / "a.csv", f'{header}\na,b\n"{table}","{table}"\nid|source|query,d\n')) == 3


def test_parquet_compressed_and_remote_files(tmp_path):
    text = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
    pd.DataFrame(RECORDS).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(RECORDS).to_csv(tmp_path / "a.csv.bz2", index=False)
    (tmp_path / "a[1].jsonl.gz").write_bytes(gzip.compress(text))
    fsspec.filesystem("memory").pipe("/bucket/a.jsonl", text)
    for path in [tmp_path / "a.parquet", tmp_path / "a.csv.bz2", tmp_path / "a[1].jsonl.gz", "memory://bucket/a.jsonl"]:
        assert [example.source for example in read_examples(path)] == [record["source"] for record in RECORDS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", "PK", "an Excel workbook; save the sheet as CSV"),
        ("a.zip", "PK", "an archive"),
        ("a.parquet", "no", "not valid Parquet"),
        ("a.jsonl.gz", "no", "Not a gzipped file"),
        *[
            ("a.json", pd.DataFrame(RECORDS).to_json(orient=o), "orient='records'")
            for o in ("columns", "index", "split")
        ],
    ],
)
def test_the_message_names_the_format(name, content, message, tmp_path):
    with pytest.raises(KltsError, match=f"{name}.*{message}"):
        read_file(tmp_path / name, content)


def test_a_json_array_is_refused_by_its_size_in_bytes(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.write('[{"source": "😀😀"},'.encode())
        file.truncate(2**30 + 1)  # sparse
    with pytest.raises(KltsError, match="at most 1,073,741,824 bytes"):
        list(read_examples(tmp_path / "a.json"))


def test_pairs_are_turns_and_tool_calls_are_refused_by_turn_and_role():
    assert Example("s", "q", [["a", "b"], ("human", "c")]).turns == [("user", "a"), ("assistant", "b"), ("user", "c")]
    with pytest.raises(KltsError, match=r"turn 2 \(role 'tool'\): it is a tool call or result"):
        Example("s", "q", [{"role": "user", "content": "a"}, {"role": "tool", "content": "8:15"}])
