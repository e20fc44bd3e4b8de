"""No command loses a user's file or its own work, or mixes two runs."""

import json
import os
import signal
import tempfile
from pathlib import Path

import fsspec
import pytest
import safetensors.numpy
import tiny

import klts

JUDGES = """
import os, signal

calls = []

def interrupted(source, response):
    calls.append(response)
    if len(calls) == int(os.environ.get("INTERRUPT_AT", 0)):
        raise KeyboardInterrupt
    return len(response) / 100

interrupted.__name__ = "judge"

class Named:
    __name__ = "named"
    __call__ = staticmethod(interrupted)

named = Named()
"""


@pytest.fixture
def command(t5, records, write_records):
    return ["generate", write_records(records[:3]), "--model", t5.files.name, "--max-new-tokens", 4]


@pytest.fixture
def judges(tmp_path, monkeypatch):
    (tmp_path / "my_judges.py").write_text(JUDGES)
    monkeypatch.syspath_prepend(tmp_path)
    import my_judges

    my_judges.calls.clear()
    return my_judges


@pytest.mark.parametrize("flag", ["--csv", "--html"])
def test_an_edited_export_is_not_replaced(flag, command, run, tmp_path):
    export = tmp_path / "export"
    command = [*command, "--output", tmp_path / "out.jsonl", flag, export]
    assert [run(*command, *limit)[0] for limit in (["--limit", 2], [], [])] == [0, 0, 0]
    export.write_bytes(edited := export.read_bytes() + b"my notes")
    assert (run(*command)[0], export.read_bytes()) == (2, edited)
    assert run(*command, "--overwrite")[0] == 0 and export.read_bytes() == edited.removesuffix(b"my notes")


def test_an_edited_sweep_table_is_not_replaced(command, run, tmp_path):
    command = ["sweep", *command[1:], "--judge", "operator:contains", "--output", tmp_path / "sweep"]
    run(*command)
    (tmp_path / "sweep/table.csv").write_text("my notes")
    status, _, message = run(*command)
    assert (status, (tmp_path / "sweep/table.csv").read_text()) == (0, "my notes") and "was edited" in message


@pytest.mark.parametrize("second_command", ["generate", "evaluate"])
def test_a_running_output_is_locked_under_any_name(second_command, command, run, judges, tmp_path, monkeypatch):
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "out.jsonl")
    (tmp_path / "in.csv").write_text("source,response\na,b\n")
    evaluate = ["evaluate", tmp_path / "in.csv", "--judge", "my_judges:named", "--output"]
    second = [*command, "--output"] if second_command == "generate" else evaluate
    messages = []

    def start_second_run(self, source, response):
        if not messages:
            messages.append("started")
            messages.append(run(*second, tmp_path / "link.jsonl")[2])
        return 0

    monkeypatch.setattr(judges.Named, "__call__", start_second_run)
    assert run(*evaluate, tmp_path / "out.jsonl")[0] == 0
    assert "another run is writing" in messages[1]


def test_evaluate_resumes_and_says_how(run, judges, write_records, tmp_path, monkeypatch):
    file = write_records({"source": f"s{i}", "response": "r" * i} for i in range(1, 41))
    command = ["evaluate", file, "--judge", "my_judges:named", "--output", tmp_path / "out.jsonl"]
    monkeypatch.setenv("INTERRUPT_AT", "30")
    status, _, message = run(*command, "--overwrite")
    assert status == 130 and "run the same command without --overwrite" in message
    status, output, _ = run(*command)
    assert (status, json.loads(output)["attribution"], len(judges.calls)) == (0, pytest.approx(0.205), 30 + 24)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 40


def test_an_overlong_response_is_reported_by_line_before_judging(run, t5, write_records):
    file = write_records([{"source": "s", "response": "r"}, {"source": "s", "response": "r" * 3000}])
    assert "line 2: field 'response' has 3,000 tokens" in run("evaluate", file, "--judge", t5.files.name)[2]


KILL_AFTER_FIVE_SAMPLES = """
import contextlib, os, sys, klts.cli, klts.sampler

generate_windows = klts.sampler.Sampler.generate_windows

def count_samples(self, *arguments, progress, **keywords):
    finished = []
    def advance(count):
        finished.append(count)
        if len(finished) == 5:
            os.kill(os.getpid(), {})
    return generate_windows(self, *arguments, progress=advance, **keywords)

klts.sampler.Sampler.generate_windows = count_samples
sys.exit(klts.cli.main())
"""


def test_a_kill_within_a_window_keeps_the_finished_samples(command, records, write_records, spawn, run, tmp_path):
    write_records(records)
    output = tmp_path / "out.jsonl"
    spawn(*command, "--output", output, command=("-c", KILL_AFTER_FIVE_SAMPLES.format(9))).communicate()
    [journal] = tmp_path.glob(".out.jsonl.journal")
    assert journal.read_text().count("\n") == 5
    journal.write_text(journal.read_text().replace('"response": "', '"response": "KEPT'))
    assert run(*command, "--output", output)[0] == 0 and output.read_text().count("KEPT") == 5
    expected = run(*command)[1].splitlines()
    assert [json.loads(line)["token_ids"] for line in output.read_text().splitlines()] == [
        json.loads(line)["token_ids"] for line in expected
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_sigterm_removes_temporary_copies(command, records, write_records, spawn, tmp_path):
    (tmp_path / "tmp").mkdir()
    with write_records(records).open() as file:
        script = KILL_AFTER_FIVE_SAMPLES.format(int(signal.SIGTERM))
        process = spawn(
            "generate", "-", *command[2:], command=("-c", script), env={"TMPDIR": str(tmp_path / "tmp")}, stdin=file
        )
    assert (process.communicate()[1].split(";")[0], process.returncode) == ("klts: terminated", 143)
    assert not list((tmp_path / "tmp").iterdir())


def test_input_that_shrinks_during_a_run_is_an_error(command, run, monkeypatch):
    generate_windows = klts.Sampler.generate_windows

    def shrink_input(*arguments, **keywords):
        command[1].write_text(command[1].read_text().splitlines(keepends=True)[0])
        return generate_windows(*arguments, **keywords)

    monkeypatch.setattr(klts.Sampler, "generate_windows", shrink_input)
    status, _, message = run(*command)
    assert status == 2 and "it had 3 records, and now 1" in message


def test_a_run_is_not_resumed_after_any_weight_changed(command, run, tmp_path):
    directory = tiny.write("t5-1.1", tmp_path / "model")
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    tensors["padding"] = tensors["shared.weight"].repeat(400, 0)  # 10 MB, so that sampling pages would miss a change
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    command = [*command, "--model", directory, "--output", tmp_path / "out.jsonl"]
    run(*command, "--limit", 1)
    with (directory / "model.safetensors").open("r+b") as file:
        file.seek(file.seek(0, os.SEEK_END) // 512 * 256 + 8192)  # between two sampled pages
        file.write(b"\1\2")
    status, _, message = run(*command)
    assert status == 2 and "revision was" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--field", "query=typo", "--limit", 1], "no record has the field 'typo'"),
        (["--field", "query=title", "--dataset", "xlsum"], "--field does not apply"),
        (["--coordinator", "localhost"], "--coordinator takes HOST:PORT"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(arguments, message, command, run):
    status, _, errors = run(*command, *arguments)
    assert (status, errors.count("\n")) == (2, 1) and message in errors


def test_the_input_may_be_a_url(command, run):
    fsspec.filesystem("memory").pipe("/bucket/in.jsonl", command[1].read_bytes())
    assert run("generate", "memory://bucket/in.jsonl", *command[2:])[:2] == run(*command)[:2]


def test_a_truncated_compilation_cache_entry_is_repaired(command, spawn):
    def generate():
        script = "import os, sys; del os.environ['JAX_COMPILATION_CACHE_DIR']; import jax, klts.cli; klts.cli.main(); print(jax.config.jax_compilation_cache_max_size)"
        return spawn(*command, "--limit", 1, command=("-c", script), env={"XDG_CACHE_HOME": cache}).communicate()

    with tempfile.TemporaryDirectory() as cache:
        generate()
        entry = max(Path(cache).rglob("*-cache"), key=lambda path: path.stat().st_size)
        os.truncate(entry, 100)
        output, errors = generate()
        assert "Warning" not in errors and entry.stat().st_size > 100 and int(output.split()[-1]) > 0
