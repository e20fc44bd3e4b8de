"""Interruptions, full disks, and outputs that are there already."""

import json
import signal

import pytest

from klts.storage.files import lock_output


@pytest.fixture
def generate_arguments(t5, tmp_path):
    """Two windows of examples."""
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"source": f"s{i % 300}"}) + "\n" for i in range(420)))
    return ["generate", tmp_path / "in.jsonl", "--model", t5.files.directory, "--max-new-tokens", 4]


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def expected_output(run, generate_arguments):
    return run(*generate_arguments)[1].encode()


def assert_same_samples(actual, expected):
    """A resumed run has other batch shapes, which can change the last digits of its floats."""
    assert actual.endswith(b"}\n")
    for lines in zip(actual.splitlines(), expected.splitlines(), strict=True):
        record, expected_record = map(json.loads, lines)
        floats = {name: pytest.approx(expected_record[name], abs=1e-5) for name in ("kl", "temperature", "log_prob")}
        assert record == expected_record | floats


@pytest.mark.parametrize("kept", [0.0001, 0.5, 0.95, 1])
def test_a_run_continues_from_wherever_it_was_cut(kept, run, generate_arguments, output_path, expected_output):
    output_path.write_bytes(expected_output[: int(len(expected_output) * kept)])
    assert run(*generate_arguments, "--output", output_path)[0] == 0
    assert_same_samples(output_path.read_bytes(), expected_output)


@pytest.mark.parametrize(("guide", "refused"), [("kl", False), ("kl_contrast", True)])
def test_a_file_of_format_1_opens_and_continues_unless_its_guide_has_changed(
    guide, refused, run, generate_arguments, output_path
):
    generate_arguments = [*generate_arguments, "--limit", 3, "--guide", guide]
    lines = run(*generate_arguments)[1].replace('"format": 2', '"format": 1').splitlines(keepends=True)
    if refused:  # it read no sigma
        lines = [line.replace('"sigma": 1.1', '"sigma": "inf"') for line in lines]
    output_path.write_text("".join(lines))
    assert run(*generate_arguments, "--output", output_path)[0] == 0
    output_path.write_text("".join(lines[:2]))
    status, _, message = run(*generate_arguments, "--output", output_path)
    assert (status, "another formula" in message) == (2 * refused, refused)
    assert output_path.read_text().startswith("".join(lines[:2])) and output_path.read_text().count("\n") == 3 - refused


SIGNAL_SCRIPT = """
import os, signal, sys, klts.cli, klts.storage.record_log

def format_json_line(record, lines=iter(range(400)), original=klts.storage.record_log.format_json_line):
    if "source" in record and next(lines, None) is None:  # within the second window
        os.kill(os.getpid(), {})
    return original(record)

klts.storage.record_log.format_json_line = format_json_line
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(klts.cli.main())
"""


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_a_run_survives_a_signal(signal_number, status, spawn, run, generate_arguments, output_path, expected_output):
    process = spawn(
        *generate_arguments, "--output", output_path, command=("-c", SIGNAL_SCRIPT.format(int(signal_number)))
    )
    errors = process.communicate()[1]
    assert (process.returncode, output_path.read_bytes().count(b"\n")) == (status, 400) and "Traceback" not in errors
    assert run(*generate_arguments, "--output", output_path)[0] == 0
    assert_same_samples(output_path.read_bytes(), expected_output)


def test_a_full_disk_leaves_whole_lines(spawn, run, generate_arguments, output_path, expected_output):
    output_path.write_bytes(
        b"".join(expected_output.splitlines(keepends=True)[:384])
    )  # the second window's journal stays small
    capped = f"import resource as r, sys, klts.cli; r.setrlimit(r.RLIMIT_FSIZE, [{len(expected_output) - 5000}] * 2); sys.exit(klts.cli.main())"
    process = spawn(*generate_arguments, "--output", output_path, command=("-c", capped))
    assert (process.communicate()[1].splitlines()[-1], process.returncode) == (
        f"klts: {output_path}: File too large",
        1,
    )
    written = output_path.read_bytes()
    assert_same_samples(written, b"".join(expected_output.splitlines(keepends=True)[: written.count(b"\n")]))
    run(*generate_arguments, "--output", output_path)
    assert_same_samples(output_path.read_bytes(), expected_output)


def test_a_closed_pipe_ends_quietly(spawn, generate_arguments):
    process = spawn(*generate_arguments)
    assert json.loads(process.stdout.readline())["source"] == "s0"
    process.stdout.close()
    assert process.stderr.read() == ""


def test_an_output_from_anything_else_is_unchanged(run, generate_arguments, output_path, expected_output):
    newer = expected_output.replace(b'"format": 2', b'"format": 99')
    cases = [
        (expected_output, ["--seed", 1], "seed was 0, is now 1"),
        (expected_output, ["--limit", 5], "line 6: it has more samples"),
        (expected_output.replace(b'"s7"', b'"other"'), [], "line 8: it was made from other input"),
        (newer, [], "format 99 is from a newer klts"),
        (b"my notes\n", [], "not a klts sample"),
        (b"my notes", [], "not a sample of this input"),
        (b'{"source": "s0"}', [], "not a sample of this input"),
    ]
    for content, arguments, message in cases:
        output_path.write_bytes(content)
        status, _, errors = run(*generate_arguments, *arguments, "--output", output_path)
        assert (status, output_path.read_bytes()) == (2, content) and message in errors
    assert (
        run(*generate_arguments, "--output", output_path, "--overwrite")[0] == 0
        and output_path.read_bytes() == expected_output
    )


def test_the_input_is_never_the_output(run, generate_arguments, output_path):
    output_path.symlink_to(generate_arguments[1])
    before = generate_arguments[1].read_bytes()
    assert "the same file" in run(*generate_arguments, "--output", output_path, "--overwrite")[2]
    assert generate_arguments[1].read_bytes() == before


def test_two_runs_cannot_share_an_output(run, generate_arguments, output_path):
    with lock_output(output_path):
        assert "another run is writing" in run(*generate_arguments, "--output", output_path)[2]
