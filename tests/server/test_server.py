"""A real server process on loopback, driven by the official client."""

import os
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import klts

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")

KEY, SECRET = "test-key", "Vellmarsh"
MESSAGES = [{"role": "user", "content": f"When does the {SECRET} ferry leave?"}]
SOURCE = [{"id": "kb-8", "text": f"The {SECRET} ferry leaves at 7:40."}]
RECORD = {"source": SOURCE, "messages": MESSAGES}
JUDGE_MODULE = "def judge(source, response):\n    return 0.9"


def start_server(model, directory, *flags):
    (directory / "constant.py").write_text(JUDGE_MODULE)
    command = [sys.executable, "-m", "klts", "serve", "--model", str(model), "--port", "0", *map(str, flags)]
    environment = os.environ | {"JAX_LOG_COMPILES": "1", "JAX_PLATFORMS": "cpu"}
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, cwd=directory)
    url = next(line for line in process.stderr if "ready at" in line).split()[-1]
    server = types.SimpleNamespace(process=process, log=[], model=str(model), health_url=url.replace("/v1", "/health"))
    threading.Thread(target=server.log.extend, args=[process.stderr], daemon=True).start()
    server.client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60)
    return server


@pytest.fixture(scope="module")
def server(get_model_directory, tmp_path_factory):
    limits = "--max-input-tokens", 256, "--max-requests", 8, "--max-body-bytes", 20000, "--batch-size", 4
    flags = *limits, "--max-new-tokens", 512, "--api-key", KEY, "--judge", "constant:judge"
    server = start_server(get_model_directory("llama3", chat=True), tmp_path_factory.mktemp("server"), *flags)
    yield server
    server.process.kill()


@pytest.fixture(scope="module")
def sampler(get_sampler):
    return get_sampler("llama3", chat=True)


def complete(server, stream=False, **fields):
    extra = {"source": SOURCE, "max_tokens": 12} | fields
    return server.client.chat.completions.create(model=server.model, messages=MESSAGES, stream=stream, extra_body=extra)


def wait_until_request_count(server, count):
    deadline = time.monotonic() + 30
    while server.client.get(server.health_url, cast_to=object)["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_seeded_response_is_that_of_generate(server, sampler):
    response = complete(server, n=2, seed=3, sigma=0.4, temperature=0.9, top_p=0.8, logprobs=True)
    samples = sampler.generate(RECORD, num_samples=2, seed=3, sigma=0.4, temperature=0.9, top_p=0.8, max_new_tokens=12)
    for choice, sample in zip(response.choices, samples, strict=True):
        assert (choice.message.content, choice.finish_reason) == (sample.response, sample.finish_reason)
        assert choice.kl == pytest.approx(sample.kl, abs=1e-3) and choice.temperature == pytest.approx(
            sample.temperature, abs=1e-3
        )
        assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(sample.log_prob, abs=1e-3)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(sampler.prompts(RECORD).ids), 24)
    assert [model.id for model in server.client.models.list()] == [response.model]


def test_concurrent_requests_of_every_guide_equal_generate(server, sampler):
    guides = ["kl", "kl_contrast", "baseline", "cad", "adacad", "entropy"]
    with ThreadPoolExecutor(6) as clients:
        responses = list(clients.map(lambda guide: complete(server, guide=guide, seed=1, max_tokens=100), guides))
    [samples] = sampler.generate_windows(
        RECORD, [klts.Setting(guide=g) for g in guides], klts.Options(seed=1, max_new_tokens=100)
    )
    assert [response.choices[0].message.content for response in responses] == [sample.response for sample in samples]


def test_a_stream_adds_up_to_the_response(server):
    stop = complete(server, seed=2, max_tokens=30).choices[0].message.content[-3:]
    fields = {"n": 2, "seed": 2, "stop": [stop], "max_tokens": 40}
    expected = complete(server, **fields)
    *chunks, last = complete(server, stream=True, stream_options={"include_usage": True}, **fields)
    for choice in expected.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [token for part in parts for token in part.tokens] == choice.tokens
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert last.usage == expected.usage and expected.choices[0].finish_reason == "stop"


def test_without_a_seed_responses_differ_and_can_be_repeated(server, sampler):
    first, second = complete(server), complete(server)
    assert first.choices[0].tokens != second.choices[0].tokens
    assert complete(server, seed=first.seed).choices[0].tokens == first.choices[0].tokens
    [drawn] = sampler.generate(RECORD, seed=None, max_new_tokens=12)
    assert (
        drawn.settings["seed"]
        and sampler.generate(RECORD, seed=drawn.settings["seed"], max_new_tokens=12)[0].tokens == drawn.tokens
    )


def test_without_a_source_sampling_is_plain(server):
    choice = complete(server, source=None, temperature=0.5, seed=0).choices[0]
    assert set(choice.kl) == {0} and set(choice.temperature) == {0.5}


def test_select_and_cite_equal_generate(server, sampler):
    fields = {"select": True, "cite": True, "seed": 4, "stop": ["e"]}
    samples = sampler.generate(RECORD, **fields, num_samples=2, max_new_tokens=12, judge=lambda *_: 0.9)
    actual = [(c.message.content, c.accepted, c.sentences) for c in complete(server, **fields, n=2).choices]
    assert actual == [(sample.response, sample.accepted, sample.sentences) for sample in samples]


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        *(({name: "x.py"}, 400, name) for name in ("template", "judge", "converter")),
        ({"guide": "os:getcwd"}, 400, "unknown guide"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": "2"}, 400, "n: "),
        ({"max_tokens": 513}, 400, "at most 512"),
        ({"source": {"a": 1}}, 400, "'source'"),
        ({"source": "long " * 60}, 400, "context_length_exceeded"),
        ({"source": None, "select": True}, 400, "needs a source"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "turn 1"),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": "At"}]}, 400, "last message"),
        ({"model": "other"}, 404, "model_not_found"),
        ({"source": "x" * 20000}, 413, "20,000 bytes"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, status, named, server):
    with pytest.raises(openai.APIStatusError) as error:
        complete(server, **fields)
    assert error.value.status_code == status and named in str(error.value.body) and error.value.body["message"]


def test_neutral_values_are_accepted(server):
    assert complete(server, presence_penalty=0, tools=None, user="ada", stop=None, logit_bias={}).choices


def test_a_wrong_key_is_refused(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()


def test_a_full_queue_is_refused_and_closed_connections_free_it(server):
    streams = [complete(server, stream=True, n=16, max_tokens=512, temperature=0) for _ in range(8)]
    with pytest.raises(openai.RateLimitError):
        complete(server)
    for stream in streams:
        stream.close()
    wait_until_request_count(server, 0)
    assert complete(server).choices


def test_sigterm_finishes_a_running_request_and_the_log_has_no_text_or_compilation(server):
    stream = complete(server, stream=True, n=4, max_tokens=300, temperature=0)
    server.process.terminate()
    assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 4
    assert server.process.wait(30) == 0
    assert not [line for line in server.log if SECRET in line or "Compiling" in line]


def test_without_a_key_only_loopback_is_served(get_model_directory, tmp_path, run):
    assert "needs --api-key" in run("serve", "--host", "0.0.0.0")[2]
    model = get_model_directory("t5-1.1")
    server = start_server(
        model, tmp_path, "--max-input-tokens", 192, "--max-new-tokens", 12, "--batch-size", 1, "--no-judge"
    )
    try:
        assert complete(server).usage.completion_tokens > 0
        with pytest.raises(openai.PermissionDeniedError):
            server.client.models.list(extra_headers={"Host": "attacker.example"})
    finally:
        server.process.kill()
