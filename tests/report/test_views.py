import csv
import html.parser
import io

import pytest
from rich.console import Console

from klts.outputs import Samples
from klts.report import tables, terminal
from klts.views import samples as view

HOSTILE = '<script>"x"</script>[bold red]\x1b]0;title\x07\x9b2J'


@pytest.fixture
def sample(t5):
    [sample] = t5.generate({"source": HOSTILE, "query": "=1+1"}, sigma=1.0, max_new_tokens=2, min_new_tokens=2)
    sample.tokens[:], sample.kl[:], sample.temperature[:], sample.rank[:] = (
        [HOSTILE, "b"],
        [2.5, 0],
        [0, 1],
        [0, 7],
    )
    return sample


def test_the_page_has_colours_and_details_and_no_markup_from_text(sample):
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(Samples([sample])._repr_html_())
    assert "script" not in dict(tags) and sum('<script>"x"</script>' in text for text in texts) == 2
    assert [(a["style"], a["data-details"]) for _, a in tags if "data-details" in a] == [
        ("background:#6eaaf5", "KL 2.5 · temperature 0 · rank 0"),
        ("background:#f7b267", "KL 0 · temperature 1 · rank 7"),
    ]


def test_the_terminal_obeys_nothing_in_the_text(sample):
    console = Console(file=io.StringIO(), width=200, color_system=None)
    console.print(terminal.render_samples([sample.record()]))
    assert console.file.getvalue().count(r"[bold red]\x1b]0;title\x07\x9b2J") == 2
    assert not {"\x1b", "\x07", "\x9b"} & set(console.file.getvalue())


def test_baseline_and_guided_stand_side_by_side(t5, records):
    samples = t5.generate(records[:2], max_new_tokens=12, sigma=float("inf")) + t5.generate(
        records[:2], max_new_tokens=12, sigma=1
    )
    columns = [list(example.columns) for example in view.group_by_example(s.record() for s in samples)]
    assert columns == [["baseline, top-p 0.95", "guided, sigma 1.0, top-p 0.95"]] * 2


def test_no_cell_is_a_formula(tmp_path):
    cells = ["=1+1", "+1", "-x", "@a", " =1", "\tx", "plain", -1.5]
    (tmp_path / "t.csv").write_bytes(b"".join(tables.encode_csv(["=name"], [{"=name": cell} for cell in cells])))
    written = [row[0] for row in csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())]
    assert written == ["'=name", "'=1+1", "'+1", "'-x", "'@a", "' =1", "'\tx", "plain", "-1.5"]
