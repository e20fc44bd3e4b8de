import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import klts
from klts.cli import main

# The tests spend their time compiling tiny models, so they compile quickly, and keep the results to themselves.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def float32_by_default():
    """The tests expect exact results, on a GPU too."""
    from klts.backend.config import BackendConfig

    detect = BackendConfig.detect
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BackendConfig, "detect", lambda *a: dataclasses.replace(detect(*a), default_dtype="float32"))
        yield


@pytest.fixture(scope="session")
def get_model_directory(tmp_path_factory):
    """The directory of a family's tiny model."""
    import tiny  # it loads JAX, which must come after the settings above

    return functools.cache(lambda family, chat=False: tiny.write(family, tmp_path_factory.mktemp("model"), chat))


@pytest.fixture(scope="session")
def shared_samplers():
    return []


@pytest.fixture(autouse=True)
def clear_prefix_caches(shared_samplers):
    """No test reuses an earlier test's prefill."""
    for sampler in shared_samplers:
        sampler.clear_prefix_cache()


@pytest.fixture(scope="session")
def get_sampler(get_model_directory, shared_samplers):
    @functools.cache
    def load_sampler(family, chat=False):
        shared_samplers.append(klts.Sampler.from_pretrained(get_model_directory(family, chat)))
        return shared_samplers[-1]

    return load_sampler


@pytest.fixture(scope="session")
def t5(get_sampler):
    return get_sampler("t5-1.1")


@pytest.fixture
def unused_t5(t5):
    """For exact floats. A used sampler may reuse a larger compiled shape, which changes their last digits."""
    return klts.Sampler.from_pretrained(t5.files.name)


@pytest.fixture(scope="session")
def get_hub_sampler():
    """A real model, whose weights are read only if a test uses them."""
    return functools.lru_cache(maxsize=2)(functools.partial(klts.Sampler.from_pretrained, lazy=True))


@pytest.fixture
def records():
    sources = [f"Fact {i}: " + "word " * (i * 7 % 23) for i in range(12)]
    return [
        {"id": i, "source": text, "query": f"What is {i}?", "reference": f"It is {i}."}
        for i, text in enumerate(sources)
    ]


@pytest.fixture
def run(capsys):
    """Runs the command in this process, and gives its status, standard output and standard error."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def spawn():
    """Starts the command in a process of its own, on the CPU."""
    started = []

    def spawn(*arguments, env=None, command=("-m", "klts"), **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        line = [sys.executable, *command, *map(str, arguments)]
        started.append(subprocess.Popen(line, env=os.environ | {"JAX_PLATFORMS": "cpu"} | (env or {}), **streams))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()


@pytest.fixture
def write_records(tmp_path):
    """Writes a JSON Lines file into `tmp_path`."""

    def write_records(records, name="in.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write_records
