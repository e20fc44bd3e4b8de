import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klts import Example, KltsError, read_examples
from klts.text import parsing

CLEAN = [Example('One, "two";\nthree', "Why?", id="a"), Example("Vier fünf", id="b")]
TEXT = st.text('ab ,;\t"\n\u2028é', min_size=1).filter(str.strip)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")

    def read(content, name="in.txt", **options):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_examples(directory / name, **options))

    return read


@pytest.mark.parametrize(
    "content",
    [
        '{"id": "a", "source": "One, \\"two\\";\\nthree", "query": "Why?"}\n{"id": "b", "source": "Vier fünf"}',
        '\ufeff\r\n{"ID": "a", " Source": "One, \\"two\\";\\nthree", "Query": "Why?"}\r\n\r\n{"id": "b", "source": "Vier fünf"}\r\n',
        json.dumps([example.record() for example in CLEAN], indent=2),
        "\n".join(json.dumps(example.record(), indent=2) for example in CLEAN),
        'id,source,query\na,"One, ""two"";\nthree",Why?\nb,Vier fünf,\n',
        '\ufeffMy sources, March;;\r\n;;\r\n ID ;SOURCE;Query ;\r\na;"One, ""two"";\r\nthree";Why?;\r\n;;;\r\nb;Vier fünf\r\n\r\n',
        'sep=;\rid;source;query\ra;"One, ""two"";\nthree";Why?\rb;Vier fünf;\r',
        'Source;;\nid;source;query\na;"One, ""two"";\nthree";Why?\nb;Vier fünf;\n',
        'id, source, query\na, "One, ""two"";\nthree", Why?\nb, Vier fünf,\n',
        '"id"\t"source"\t"query"\na\t"One, ""two"";\nthree"\tWhy?\nb\tVier fünf\t\n',
    ],
)
def test_every_spelling_reads_like_the_clean_file(content, read):
    assert read(content) == CLEAN


@given(
    st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_whatever_csv_writes_comes_back(read, rows, delimiter, ending):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows([("source", "query"), *rows])
    assert [(example.source, example.query) for example in read(text.getvalue())] == rows


@given(
    st.lists(st.fixed_dictionaries({"source": TEXT, "note": st.lists(TEXT)}), min_size=1, max_size=4),
    st.booleans(),
)
def test_whatever_json_writes_comes_back(read, records, as_array):
    text = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    assert [example.record() for example in read(json.dumps(records) if as_array else text)] == records


def test_other_names_can_be_mapped(read):
    [example] = read("Article Text,source\nbody,bbc.com\n", fields={"source": "article text"})
    assert example.record() == {"source": "body", "original_source": "bbc.com"}


def test_a_mapping_that_fits_no_record_is_refused(read):
    with pytest.raises(KltsError, match="no record has the field 'qestion'"):
        read("source,question\na,b\n", fields={"query": "qestion"})


def test_a_question_column_is_the_query_and_lists_in_cells_are_lists(read):
    [example] = read('source,Question,history,reference\n"[""a"", ""b""]",Why?,"[\'Hi\', \'Hello\']",[1] cited\n')
    assert (example.source_text, example.get_text("query"), example.references) == ("a\n\nb", "Why?", ["[1] cited"])
    assert example.turns == [("user", "Hi"), ("assistant", "Hello")]


def test_a_row_of_a_data_frame():
    row = {"ID": np.int64(3), "Source": "s", "query": "q", "history": np.array(["a", "b"]), "reference": np.nan}
    expected = {"id": 3, "source": "s", "query": "q", "history": ["a", "b"], "reference": None}
    assert json.loads(json.dumps(Example.from_record(row).record())) == expected


def test_passages_and_messages(read):
    messages = [{"role": "User", "content": "Hi"}, {"role": "assistant", "content": [{"text": "Hello"}]}]
    [rich] = read(
        json.dumps({"source": ["a", {"title": "T", "text": "b"}], "history": messages, "id": 7, "query": "q"})
    )
    [plain] = read('id,query,source,history\n7,q,"a\n\nT\nb","[""Hi"", ""Hello""]"\n')
    assert (rich.source_text, rich.turns) == ("a\n\nT\nb", [("user", "Hi"), ("assistant", "Hello")])
    assert rich.compute_digest() == plain.compute_digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"source": "a"}\n\n{"source": "b",}', "line 3: not valid JSON"),
        ('{"source": "a"}\n{"query": "b"}', "line 2: field 'source' is missing"),
        ('[\n{"source": "a"},\n{"source": " "}]', "line 3: field 'source' is empty"),
        ('[{"source": "a"},\n{"source": "b"}', "line 2: not valid JSON"),
        ('[{"source": "a"},\n"b"]', "line 2: a record must be a JSON object"),
        ('{"source": "a", "query": {}}', "line 1: field 'query' must be text, not an object"),
        ('{"source": "a", "history": [{"role": "tool"}]}', "line 1: field 'history' is invalid at turn 1"),
        ('{"source": "a", "Source": "b"}', "line 1: field 'source' comes twice"),
        ('{"source": "a", "source": "b"}', "line 1: field 'source' comes twice"),
        ('{"source": "a", "note": "\\ud800"}', "line 1: field 'note' holds half"),
        ('{"source": "a", "note": 1e999}', "line 1: field 'note' holds a number"),
        ('{"prompt": "a"}', "line 1: field 'prompt_without_source' is missing"),
        ('{"source": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "line 1: a record may be nested at most 32"),
        ('{"source": ' + "[" * 100_000, "line 1: a record may be nested at most 32"),
        ("text,question\na,b", r"line 1: no column is named source \(found: text, question\)"),
        ('source,query\n"a\nb",c\nd,e,f', "line 4: 3 cells under 2 columns"),
        ('source\tquery\n"Stop, he said\tWho?\nIt is 5"\tHow long?', "line 2: a quotation mark joins lines"),
        ("id,source,query\n1,line one\nline two,Q", "line 3: 2 of 3 cells; quote text"),
        ('source,query\na,b\n"never closed,c\nd,e', "line 3: unexpected end of data"),
        ("source\nok\ncafé".encode("cp1252"), "line 3: not UTF-8"),
        ("source\nok".encode("utf-16"), "line 1: not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_record_is_named_by_file_line_and_field(content, message, read):
    with pytest.raises(KltsError, match=rf"in\.txt, {message}"):
        read(content)


def test_a_record_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(KltsError, match="line 2: a record may have at most 100 characters"):
        read('{"source": "a"}\n' + json.dumps({"source": "a" * 200}))
