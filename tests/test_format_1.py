"""Files that commit e17ec6d wrote open, and continue under the commands that began them."""

import json
import shutil
from pathlib import Path

import pytest

import klts


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "recorded" / "format1", tmp_path / "stored"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def keep_first_line(path):
    Path(path).write_text(Path(path).read_text().splitlines(keepends=True)[0])


@pytest.mark.parametrize("name", ["samples", "chat_samples", "system_samples", "passthrough_samples", "sweep/samples"])
def test_samples_are_evaluated_whole(name, run):
    assert run("evaluate", f"{name}.jsonl", "--judge", "operator:contains", "--output", "out.jsonl")[0] == 0
    for stored, scored in zip(read_lines(f"{name}.jsonl"), read_lines("out.jsonl"), strict=True):
        assert all(scored.get(f"original_{field}", scored[field]) == value for field, value in stored.items())


@pytest.mark.parametrize(
    "arguments", ["--model t5 --output samples.jsonl", "--model chat --limit 2 --output chat_samples.jsonl"]
)
def test_an_unfinished_run_continues_with_its_own_defaults(arguments, run):
    expected = read_lines(path := arguments.split()[-1])
    keep_first_line(path)
    assert [run("generate", "records.jsonl", *arguments.split())[0] for _ in range(2)] == [0, 0]
    for name in ("token_ids", "source_tokens_dropped"):
        assert [record[name] for record in read_lines(path)] == [record[name] for record in expected]


def test_an_unedited_export_is_recognized(run):
    assert (
        run("generate", "records.jsonl", "--model", "t5", "--output", "samples.jsonl", "--csv", "samples.csv")[0] == 0
    )


def test_a_run_whose_prompts_have_changed_opens_but_does_not_continue(run):
    command = ["generate", "system.jsonl", "--model", "chat", "--max-new-tokens", 4, "--output", "system_samples.jsonl"]
    assert run(*command)[0] == 0
    Path("system.jsonl").write_text(Path("system.jsonl").read_text() * 2)
    status, _, message = run(*command)
    assert (status, len(read_lines("system_samples.jsonl"))) == (2, 1) and "another prompt" in message


def test_scored_samples_open(run):
    status, output, _ = run("evaluate", "system_samples.jsonl", "--judge", "t5", "--output", "scored.jsonl")
    assert (status, json.loads(output)["attribution"]) == (0, read_lines("scored.jsonl")[0]["attribution"])


def test_a_sweep_opens_and_continues(caplog):
    def sweep():
        keywords = {"grid": {"g": {"sigma": [0.5, 1]}}, "judge": "t5", "num_samples": 1, "max_new_tokens": 4}
        return klts.sweep(klts.Sampler.from_pretrained("t5"), klts.read_examples("records.jsonl"), "sweep", **keywords)

    expected = json.loads(Path("sweep/results.json").read_text())
    assert sweep() == expected and "data:image/png" in klts.write_report("sweep").read_text()
    assert "was edited" not in caplog.text
    keep_first_line("sweep/samples.jsonl")
    assert [row["var_rank"] for row in sweep()] == pytest.approx([row["var_rank"] for row in expected])
    continued = [record["attribution"] for record in read_lines("sweep/samples.jsonl")]
    assert "by sentence" in json.loads(Path("sweep/sweep.json").read_text())["judge"] and sweep()[0]["usable"] == 0
    assert continued[0] == pytest.approx(klts.evaluate(read_lines("sweep/samples.jsonl")[:1], "t5")["attribution"])


def test_unfinished_scores_are_judged_again_by_sentence(run):
    Path("system_samples.jsonl").write_text(Path("system_samples.jsonl").read_text() * 2)
    assert run("evaluate", "system_samples.jsonl", "--judge", "t5", "--output", "scored.jsonl")[0] == 0
    assert ["by sentence" in record["judge"] for record in read_lines("scored.jsonl")] == [True, True]


def test_a_conversation_continues_with_its_own_default_sigma(run):
    stored = read_lines("samples.jsonl")[0]
    record = {"id": 0, "source": "A fact.", "query": "Why?", "history": ["Hello.", "Hi."]}
    outputs = {name: value for name, value in stored.items() if name not in read_lines("records.jsonl")[0]}
    outputs["settings"] |= {"template": "conversation", "sigma": 0.49}
    Path("turns.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    Path("out.jsonl").write_text(json.dumps(record | outputs) + "\n")
    assert [run("generate", "turns.jsonl", "--model", "t5", "--output", "out.jsonl")[0] for _ in range(2)] == [0, 0]
    assert [record["settings"]["sigma"] for record in read_lines("out.jsonl")] == [0.49, 0.49]


def test_a_training_checkpoint_continues():
    steps, keywords = [], {"steps": 4, "batch_size": 2, "accumulate": 1, "learning_rate": 0.01, "save_every": 2}
    keywords |= {"template": "{{ source[:8] }} {{ query }}", "progress": lambda done, total: steps.append(done)}
    history = klts.finetune("t5", klts.read_examples("records.jsonl"), "training", **keywords)
    assert steps[0] == 2
    expected = json.loads(Path("expected_history.json").read_text())
    assert history[0] == expected[0] and history[1:] == [pytest.approx(entry, rel=1e-4) for entry in expected[1:]]
