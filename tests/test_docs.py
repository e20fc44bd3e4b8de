"""The manual's `python` and `bash` blocks run as they stand, on a tiny model."""

import json
import re
import shlex
from pathlib import Path

import pytest

from klts.models.hub import ModelFiles

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.DOTALL | re.MULTILINE)


# tests/t5x/test_manual.py runs the T5X page.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text()) and p.stem != "t5x"], ids=lambda p: p.stem
)
def test_examples_run(page, run, records, get_model_directory, tmp_path, monkeypatch):
    find = ModelFiles.find
    monkeypatch.setattr(
        ModelFiles,
        "find",
        lambda name, revision=None: find(name if Path(name).is_dir() else get_model_directory("t5-1.1")),
    )
    monkeypatch.chdir(tmp_path)
    Path("qa.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records[:2]))
    Path("articles.csv").write_text("Article;Question\nSome text;Why?\n")
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
            continue
        for line in code.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            status, _, errors = run(*arguments)
            assert (program, status) == ("klts", 0), f"{line}: {errors}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
