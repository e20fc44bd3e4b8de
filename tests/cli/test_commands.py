import dataclasses
import io
import json
import re
import subprocess
import sys

import pytest
import tiny

from klts.cli import cli
from klts.config import Options, Setting
from klts.defaults import DEFAULT_MODEL
from klts.request_builder import RequestBuilder
from klts.training.config import TrainingConfig


@pytest.fixture
def model(t5):
    return ["--model", t5.files.directory, "--max-new-tokens", 12]


@pytest.fixture
def file(records, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records[:2]))
    return tmp_path / "in.jsonl"


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_generate_writes_what_python_returns(run, model, file, unused_t5, records):
    status, output, errors = run("generate", file, *model, "--sigma", 0.5, "--seed", 3)
    assert status == 0
    assert parse_json_lines(output) == [
        s.record() for s in unused_t5.generate(records[:2], sigma=0.5, seed=3, max_new_tokens=12)
    ]
    assert re.fullmatch(
        r"klts: 2 samples reached --max-new-tokens.*\nklts: 2 samples, mean temperature 0\.\d\d, \d+% of tokens cooled .*\n",
        errors,
    )


def test_a_spreadsheet_on_standard_input_gives_the_same_samples(run, model, file, records, monkeypatch):
    sheet = "Title\r\nID;Text;Query\r\n" + "".join(f"{r['id']};{r['source']};{r['query']}\r\n" for r in records[:2])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(sheet.encode("utf-8-sig"))))
    piped, clean = run("generate", "-", "--field", "source=text", *model), run("generate", file, *model)
    assert (
        [r["token_ids"] for r in parse_json_lines(piped[1])]
        == [r["token_ids"] for r in parse_json_lines(clean[1])]
        != []
    )


def test_a_source_file_and_both_prompts(run, model, tmp_path):
    (tmp_path / "s.txt").write_text("\ufeffSOURCE\r\n")
    [shown] = parse_json_lines(
        run("generate", "--source-file", tmp_path / "s.txt", "--query", "QUERY", "--show-prompts", *model)[1]
    )
    assert shown["prompt"] == "Article: SOURCE\n\n" + shown["prompt_without_source"]


def test_the_demo_compares_and_exports(run, model, tmp_path):
    status, output, _ = run("generate", *model, "--html", tmp_path / "a.html", "--csv", tmp_path / "a.csv")
    assert status == 0
    assert [r["settings"]["guide"] for r in parse_json_lines(output)] == (["baseline"] * 3 + ["kl"] * 3) * 3
    page = (tmp_path / "a.html").read_text()
    assert page.count("<th>baseline") == page.count("<th>guided") == 3 and "http" not in page.replace("http-equiv", "")
    assert (tmp_path / "a.csv").read_text("utf-8-sig").count('"baseline, top-p 0.95"') == 9


def test_a_terminal_gets_colours_and_not_json(run, model, monkeypatch):
    monkeypatch.setattr("klts.cli.outputs.is_terminal", lambda: True)
    for arguments in (["--source", "live"], []):
        status, output, _ = run("generate", *model, *arguments)
        assert status == 0 and "(unguided)" in output and "token_ids" not in output


def test_flags_beat_macros_which_beat_files(run, model, file, tmp_path):
    (tmp_path / "p.gin").write_text("SIGMA = 2\nTOP_K = 7\nSEED = 1\nNUM_DECODES = 2\nINFER_OUTPUT_DIR = 'x'\n")
    gin = ["--gin_file", tmp_path / "p.gin", "--gin.TOP_K=9", "--gin.SEED=2", "--gin.decoding_fn=kl_guided"]
    _, output, errors = run("generate", file, *model, *gin, "--seed", 3)
    settings = parse_json_lines(output)[0]["settings"]
    assert [settings[k] for k in ("guide", "sigma", "top_k", "seed", "num_samples")] == ["kl", 2, 9, 3, 2]
    assert "no use for the macro INFER_OUTPUT_DIR" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sigma", "0"], "sigma must be greater than 0"),
        (["--sigma", "nan"], "sigma must be greater than 0"),
        (["--temperature", "hot"], "'hot' is not a valid float"),
        (["--sigm", "1"], "No such option"),
        (["--gin.SIGAM=1"], "did you mean SIGMA"),
        (["--gin.TOP_K=2.5"], "'2.5' is not a valid integer"),
        (["--gin.SIGMA=[1"], "--gin.SIGMA=[1"),
        (["--gin.decoding_fn=kl_guide"], "did you mean kl_guided"),
        (["--gin_file", "absent.gin"], "unknown gin file"),
        (["--gin.TEMPLATE=3"], "unknown template '3'"),
        (["--source", "s", "--template", "qa"], "field 'query' is missing"),
        (["--revision", "main"], "a directory has no revisions"),
        (["--model", "./absent"], "no such directory"),
        (["--dtype", "float16"], "float16 is refused"),
        (["absent.jsonl"], "absent.jsonl: No such file"),
        (["--query", "q"], "--query needs --source"),
        (["--source", "s", "--output", "x.csv"], "see also --csv"),
    ],
)
def test_one_clear_line(arguments, message, run, model):
    status, output, errors = run("generate", *model, *arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_an_unsupported_architecture(run, tmp_path):
    status, _, errors = run("generate", "--model", tiny.write("t5", tmp_path, model_type="bart"))
    assert status == 2 and re.fullmatch("klts: model .*: the architecture 'bart' is not supported; .*\n", errors)


@pytest.mark.parametrize("command", ["generate", "sweep", "calibrate", "finetune"])
def test_a_bad_record_is_found_before_the_model_is_looked_for(command, run, file, tmp_path):
    file.write_text(file.read_text() + '{"source": {}}\n')
    output = ["--output", tmp_path / "out"] * (command != "calibrate")
    assert run(command, file, "--model", "./absent", *output) == (
        2,
        "",
        f"klts: {file}, line 3: field 'source' must be text, not an object\n",
    )


def test_running_out_of_memory(run, model, monkeypatch):
    import jax.numpy as jnp

    monkeypatch.setattr(
        RequestBuilder, "validate_examples", lambda *arguments: jnp.zeros(2**48, "int8").block_until_ready()
    )
    status, _, errors = run("generate", *model)
    assert (status, errors.count("\n")) == (1, 1) and "out of memory" in errors


def test_evaluate_scores_other_systems_records(run, tmp_path):
    (tmp_path / "in.csv").write_text("source,response,prompt,rank,attribution\na b,b,p,1,CC\na b,c,p,2,CC\nd,,p,3,CC\n")
    arguments = [
        "evaluate",
        tmp_path / "in.csv",
        "--judge",
        "operator:contains",
        "--output",
        tmp_path / "out.jsonl",
    ]
    [summary] = parse_json_lines(run(*arguments)[1])
    assert (summary["attribution"], summary["var_rank"]) == (pytest.approx(1 / 3), None)
    assert [r["attribution"] for r in parse_json_lines((tmp_path / "out.jsonl").read_text())] == [1, 0, 0]
    assert parse_json_lines((tmp_path / "out.jsonl").read_text())[0]["original_attribution"] == "CC"
    assert parse_json_lines(run(*arguments)[1]) == [summary]
    assert "--overwrite" in run(*arguments, "--judge", "operator:eq")[2]


def test_evaluate_keeps_settings_apart(run, model, file, tmp_path):
    run("generate", file, *model, "--compare", "--output", tmp_path / "both.jsonl")
    [summary] = parse_json_lines(run("evaluate", tmp_path / "both.jsonl", "--judge", "operator:contains")[1])
    baseline, guided = summary["by_setting"].values()
    assert baseline["mean_temperature"] == 1 > summary["mean_temperature"] > guided["mean_temperature"]


def test_a_resumed_run_replaces_its_own_exports_and_no_other_file(run, model, file, tmp_path):
    command = ["generate", file, *model, "--output", tmp_path / "o.jsonl", "--html", tmp_path / "o.html", "--csv"]
    assert [run(*command, tmp_path / "o.csv")[0] for _ in range(2)] == [0, 0]
    (tmp_path / "mine.csv").write_text("mine")
    assert (run(*command, tmp_path / "mine.csv")[0], (tmp_path / "mine.csv").read_text()) == (2, "mine")


def test_sweep_and_calibrate(run, model, file, tmp_path):
    status, output, _ = run("sweep", file, *model, "--judge", "operator:contains", "--output", tmp_path / "s")
    assert (status, len(parse_json_lines(output))) == (0, 10) and (tmp_path / "s" / "report.html").is_file()
    [result] = parse_json_lines(run("calibrate", file, *model)[1])
    assert sum(result["histogram"]) == result["tokens"] > 0


def test_help_needs_no_jax():
    code = "import sys; from klts.cli import main; main(['generate', '--help']); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


@pytest.mark.parametrize(("command", "homes"), [("generate", [Setting, Options]), ("finetune", [TrainingConfig])])
def test_the_defaults_in_the_help_are_the_real_ones(command, homes):
    real = {f.name: f.default for home in homes for f in dataclasses.fields(home)} | {"model": DEFAULT_MODEL}
    stated = {
        p.name: re.search(r"\[default: (\S+)\]", getattr(p, "help", "") or "") for p in cli.commands[command].params
    }
    checked = {name: actual[1] for name, actual in stated.items() if actual and name in real}
    assert len(checked) > 6 and checked == {name: str(real[name]) for name in checked}
