"""Questions, system prompts and chat templates."""

import json
import re
from pathlib import Path

import pytest
import tiny

import klts

SYSTEM = {"role": "system", "content": "SYSTEM"}
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
)


def load_with_chat_template(template, directory):
    config = tiny.write("llama2", directory, chat=True) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    return klts.Sampler.from_pretrained(directory, lazy=True)


def make_messages(*roles):
    return [{"role": role, "content": role[0] + str(index)} for index, role in enumerate(roles)]


@pytest.mark.parametrize(("family", "chat"), [("t5", False), ("gpt2", False), ("llama2", True)])
def test_messages_and_system_are_read_like_query_and_history(family, chat, get_sampler):
    build, messages = get_sampler(family, chat).prompts, make_messages("user", "assistant", "user")
    expected = build({"source": "s", "history": [SYSTEM, *messages[:2]], "query": "u2"})
    assert "SYSTEM" in expected.text and "u2" in expected.text
    assert build({"source": "s", "messages": [SYSTEM, *messages]}) == expected
    assert build({"source": "s", "system": "SYSTEM", "messages": messages}) == expected
    assert build({"source": "s", "query": "", "question": "q"}) == build({"source": "s", "query": "q"})
    assert "SYSTEM" in build({"source": "s", "system": "SYSTEM"}).text


def test_a_final_assistant_message_is_the_reference():
    example = klts.Example(source="s", messages=make_messages("user", "assistant"))
    assert (example.get_text("query"), example.turns, example.references) == ("u0", [], ["a1"])


@pytest.mark.parametrize(
    "field", [{"prompt": "Explain"}, {"user_input": "Explain"}, {"Frage": "Wann?"}, {"dialog": ["a"]}]
)
def test_an_unread_question_is_refused_before_the_weights_load(field, t5, run, write_records):
    [name], record = field, {"source": "s"} | field
    status, _, message = run("generate", write_records([record]), "--model", t5.files.name)
    assert status == 2 and re.search(f"line 1: field '{name}'.*--field \\w+={name}", message)
    assert t5.prompts(record, template="summary") == t5.prompts({"source": "s", "title": "Why?"})


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        (["system", "user", "assistant"], "[s0\n\nu1][a2][S Q]"),
        (["assistant"], "[a0\n\nS Q]"),
        (["user", "user", "assistant", "user"], "[u0\n\nu1][a2][u3\n\nS Q]"),
    ],
)
def test_turns_are_merged_for_a_template_that_demands_alternation(roles, expected, tmp_path):
    record = {"source": "S", "query": "Q", "history": make_messages(*roles)}
    assert (
        load_with_chat_template(ALTERNATING, tmp_path).prompts(record, template="{{ source }} {{ query }}").text
        == expected
    )


def test_a_system_message_does_not_change_sigma(t5):
    record = {"source": "s", "query": "q"}
    samples = t5.generate([record, record | {"history": [SYSTEM]}], max_new_tokens=1)
    assert [sample.settings["sigma"] for sample in samples] == [1.1, 1.1]


def test_the_users_instructions_replace_the_request_for_brevity(get_sampler):
    records = [{"query": "Why?"}, {"query": "Why?", "history": [SYSTEM]}, {"query": "Explain in a paragraph."}]
    prompts = [get_sampler("llama2", chat=True).prompts({"source": "s"} | record).text for record in records]
    assert ["in a sentence or two" in text for text in prompts] == [True, False, False]


def test_the_manual_shows_the_wording_of_the_templates(get_sampler):
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for sampler in (get_sampler("t5"), get_sampler("gpt2"), get_sampler("llama2", chat=True)):
        for record in ({}, {"query": "QUERY"}):
            text = sampler.prompts({"source": "SOURCE"} | record).text.replace("\n", "⏎")
            assert f"`{re.sub('<start>user: |<end>.*', '', text)}`" in page


def test_a_chat_template_gets_a_fixed_date_and_a_closed_reasoning_block(tmp_path):
    template = "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}<think>\n"
    text = load_with_chat_template(template, tmp_path).prompts({"source": "s"}).text
    assert text.startswith("2024-07-26") and text.rstrip().endswith("</think>")


def test_the_chat_template_can_be_turned_off(get_sampler, run):
    sampler, record = get_sampler("llama2", chat=True), {"source": "s", "query": "q"}
    assert sampler.prompts(record, chat=False) == get_sampler("llama2").prompts(record)
    _, output, _ = run("generate", "--source", "s", "--model", sampler.files.name, "--no-chat", "--max-new-tokens", 1)
    assert json.loads(output)["settings"]["chat"] is False
    with pytest.raises(klts.KltsError, match="has no chat template"):
        get_sampler("llama2").prompts(record, chat=True)


def test_the_default_lengths_depend_on_the_model(get_sampler, t5):
    def get_lengths(sampler, **keywords):
        settings = sampler.generate({"source": "s"}, stop=list("aeiou"), **keywords)[0].settings
        return settings["max_new_tokens"], settings["max_input_tokens"]

    assert get_lengths(get_sampler("llama2", chat=True)) == (512, 1536)
    assert get_lengths(get_sampler("llama2", chat=True), max_input_tokens=1984) == (64, 1984)
    assert t5.prompts({"source": "x" * 2000}).source_tokens_dropped == 0


def test_a_t5_refuses_a_prompt_that_its_attention_cannot_hold(t5):
    assert t5.prompts({"source": "s"}, max_input_tokens=100_000).ids
    with pytest.raises(klts.KltsError, match="at most 8,192"):
        t5.prompts({"source": "x" * 9000}, max_input_tokens=100_000)
