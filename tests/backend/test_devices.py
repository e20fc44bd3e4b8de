import json
import socket
from pathlib import Path

import compiled
import jax
import pytest

import klts
from klts.backend.config import BackendConfig
from klts.engine.model_runner import run_decode_loop
from klts.models.hub import ModelFiles

ON_FOUR_DEVICES = """
import json, re, sys
import jax, klts, compiled
from klts.engine.model_runner import run_decode_loop

records, result = json.loads(sys.argv[1]), []
for directory, shard_weights in zip(sys.argv[2:], [False, True, False, 2, 2]):
    sampler = klts.Sampler.from_pretrained(directory, shard_weights=shard_weights)
    samples = sampler.generate(records, num_samples=2, sigma=1.0, max_new_tokens=12, batch_size=4)
    traced, static = compiled.get_decode_arguments(sampler)
    program = run_decode_loop.lower(*traced, **static).compile()
    collective = r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\\((.*)"
    cache = program.output_shardings[1].decode[0].keys.shard_shape(traced[1].decode[0].keys.shape)
    kernel = sampler.params["decoder"]["0"]["up"]["kernel"]
    result.append({
        "tokens": [s.token_ids for s in samples],
        "collectives": re.findall(collective, program.as_text()),
        "streams_and_slots_per_device": cache[:2],
        "weight_fraction": kernel.addressable_shards[0].data.size / kernel.size,
    })
print(json.dumps(result))
"""
FOUR_DEVICES = {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": str(Path(compiled.__file__).parent)}


def test_four_devices_give_what_one_does(spawn, get_sampler, get_model_directory, records):
    families = ["t5-1.1", "t5-1.1", "gemma2", "gemma2", "gpt2"]
    arguments = json.dumps(records[:7]), *map(get_model_directory, families)
    output, errors = spawn(*arguments, command=("-c", ON_FOUR_DEVICES), env=FOUR_DEVICES).communicate()
    assert output, errors
    results = json.loads(output)
    for family, result in zip(families, results, strict=True):
        expected = get_sampler(family).generate(records[:7], num_samples=2, sigma=1.0, max_new_tokens=12)
        assert result["tokens"] == [sample.token_ids for sample in expected]
    assert [r["weight_fraction"] for r in results] == [1, 0.25, 1, 0.5, 0.5]
    # Both streams of a prompt are always on one device.
    assert [r["streams_and_slots_per_device"] for r in results] == [[2, 1], [2, 4], [2, 1], [2, 2], [2, 2]]
    # Under data parallelism, devices exchange only the loop's condition.
    for result in results[:3:2]:
        assert result["collectives"] and all("f32" not in shape for shape, _, _ in result["collectives"])
    # Under tensor parallelism, each of the two layers has one all-reduce per output projection, and nothing else.
    for result, projection_count in [(results[1], 3), (results[3], 2), (results[4], 2)]:
        in_blocks = [kind for _, kind, metadata in result["collectives"] if "Block" in metadata]
        assert in_blocks == ["all-reduce"] * 2 * projection_count


SHARDED_FINETUNE = """
import json, sys, klts

def interrupt(done, total):
    if done == 1:
        raise KeyboardInterrupt

klts.finetune(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3], shard_weights=2, progress=interrupt, **json.loads(sys.argv[4]))
"""


def test_a_sharded_training_checkpoint_resumes_on_one_device(spawn, get_model_directory, records, tmp_path):
    model, keywords = get_model_directory("llama2"), {"steps": 2, "accumulate": 1, "template": "{{ source[:8] }}"}
    arguments = model, json.dumps(records), tmp_path / "sharded", json.dumps(keywords)
    errors = spawn(*arguments, command=("-c", SHARDED_FINETUNE), env=FOUR_DEVICES).communicate()[1]
    assert (tmp_path / "sharded/training.checkpoint").exists(), errors
    actual, expected = (klts.finetune(model, records, tmp_path / name, **keywords)[-1] for name in ("sharded", "whole"))
    assert actual == pytest.approx(expected, rel=1e-4)


# Longer than the 30 s that Gloo waits for another process.
LOAD_SLOWLY = """
import sys, time, klts.cli
from klts.models.loader import Checkpoint

load = Checkpoint.load_params
Checkpoint.load_params = lambda *arguments: time.sleep(35) or load(*arguments)
sys.exit(klts.cli.main())
"""


def test_two_processes_write_one_complete_output_although_one_loads_slowly(spawn, t5, records, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(records[:7]))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = [
        "generate",
        tmp_path / "in.json",
        "--model",
        t5.files.directory,
        "--output",
        tmp_path / "out.jsonl",
    ]
    cluster = ["--distributed", "--coordinator", address, "--num-processes", 2, "--process-id"]
    commands = [("-c", LOAD_SLOWLY), ("-m", "klts")]
    processes = [spawn(*common, "--max-new-tokens", 12, *cluster, i, command=commands[i]) for i in (0, 1)]
    messages = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], messages
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = t5.generate(records[:7], max_new_tokens=12)
    assert [(r["id"], r["token_ids"]) for r in written] == [(s.example.id, s.token_ids) for s in expected]


@pytest.mark.parametrize("family", ["t5-1.1", "gemma2"])
def test_the_accelerator_configuration_gives_the_same_samples(family, get_sampler, records):
    default = get_sampler(family)
    accelerated = klts.Sampler(default.files, "float32", BackendConfig.for_platform("tpu"))
    # Slots are refilled at different times, and the caches grow.
    keywords = {"num_samples": 9, "sigma": 1.0, "top_k": 40, "stop": "e", "max_new_tokens": 80, "batch_size": 12}
    actual, expected = (
        [sample.token_ids for sample in s.generate(records, **keywords)] for s in (accelerated, default)
    )
    assert actual == expected and max(map(len, actual)) > 64


@pytest.mark.parametrize(("platform", "has_cudnn"), [("tpu", False), ("cuda", True)])
@pytest.mark.parametrize("family", ["t5-1.1", "llama3"])
def test_generation_lowers_for_accelerators(platform, has_cudnn, family, get_model_directory, monkeypatch):
    cudnn_calls, attention = [], jax.nn.dot_product_attention
    if not BackendConfig.detect().use_cudnn_attention:  # JAX cannot trace that kernel without its library
        monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation, **k: attention(*a, **k))
    traced_attention = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, **k: cudnn_calls.append(1) or traced_attention(*a, **k)
    )
    backend = BackendConfig.for_platform(platform, has_cudnn=has_cudnn)
    sampler = klts.Sampler(ModelFiles.find(get_model_directory(family)), None, backend)
    traced, static = compiled.get_decode_arguments(sampler)
    leaves, structure = jax.tree.flatten(traced)

    @jax.jit
    def generate(tokens, *leaves):
        arguments = jax.tree.unflatten(structure, leaves)
        prompt_kv = sampler.model.prefill(arguments[0], tokens, tokens[:, 0])
        return jax.tree.leaves([prompt_kv, run_decode_loop(*arguments, **static)])

    checks = [jax.export.DisabledSafetyCheck.custom_call("__cudnn$fmhaScaleBiasSoftmax")]
    export = jax.export.export(generate, platforms=[platform], disabled_checks=checks)
    module = export(jax.ShapeDtypeStruct((2, 32), "int32"), *leaves).mlir_module()
    assert "stablehlo.while" in module and "bf16" in module and bool(cudnn_calls) == has_cudnn
    assert "xla_ffi_python" not in module  # no host callback
    assert "optimization_barrier" not in module  # the CPU kernels have barriers
