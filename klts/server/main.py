"""Starts the server: binds, loads the model, compiles its programs, and serves until a signal."""

import contextlib
import dataclasses
import logging
import socket
import threading
from typing import Any

import uvicorn

from klts.config import Options
from klts.defaults import SERVER_DEFAULTS
from klts.engine.batch_planner import BatchLimits
from klts.errors import KltsError
from klts.judging.verdicts import Judge
from klts.runtime import ModelRuntime
from klts.server.app import ChatService, create_app, is_loopback
from klts.server.protocol import SequenceBuilder
from klts.server.warmup import create_fixed_planner, list_warmup_tasks
from klts.server.worker import EngineWorker
from klts.signals import Terminated
from klts.text.templates import find_template

_LOG = logging.getLogger("klts")


def bind_socket(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is not None and not api_key.strip():
        raise KltsError("--api-key is empty")
    if api_key is None and not is_loopback(host):
        raise KltsError(f"--host {host} is not a loopback address, so it needs --api-key")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise KltsError(f"cannot listen on {host}:{port}: {error.strerror}") from error


def serve(listener: socket.socket, runtime: ModelRuntime, options: Options, judge: Judge | None, **limits: Any) -> None:
    """Returns after SIGTERM or Ctrl-C, once the running requests have finished. `limits` are `ChatService`'s."""
    options = _resolve_limits(runtime, options)
    # A decoder-only model pads only a prompt's last chunk.
    planner = create_fixed_planner(runtime, buckets_per_octave=4 if runtime.model.is_encoder_decoder else 2)
    lengths: Any = (
        options.max_input_tokens,
        options.max_new_tokens,
        BatchLimits(options.batch_size, options.speculative_tokens),
    )
    planner.decode_shapes = planner.list_decode_shapes(*lengths)
    tasks, worker = list_warmup_tasks(runtime, planner, options, judge), EngineWorker(runtime, planner)
    app = create_app(ChatService(SequenceBuilder(runtime.requests, options, judge), worker, **limits))
    server = uvicorn.Server(uvicorn.Config(app, access_log=False, log_config=None, ws="none", lifespan="off"))
    host, port = listener.getsockname()[:2]
    url, failures = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", []

    def warm_up_and_run() -> None:
        try:
            for task in tasks:
                if not worker.is_stopped.is_set():
                    task()
            worker.run(on_ready=lambda: _LOG.warning(f"ready at {url}"))
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    _LOG.warning(f"compiling {len(tasks)} programs for {url}; a later start reads them from the cache")
    thread = threading.Thread(target=warm_up_and_run)
    thread.start()
    try:
        with contextlib.suppress(Terminated, KeyboardInterrupt):  # uvicorn raises the signal again when it is done
            server.run([listener])
    finally:
        worker.stop()
        thread.join()
    for failure in failures:
        raise failure


def _resolve_limits(runtime: ModelRuntime, options: Options) -> Options:
    """Returns `options` with both token limits, and with the template read once."""
    model, new_tokens = runtime.model, SERVER_DEFAULTS["max_new_tokens"]
    if not model.is_encoder_decoder:
        new_tokens = min(new_tokens, model.max_positions // 4)
    template = options.template and find_template(options.template)
    limited = dataclasses.replace(options, max_new_tokens=options.max_new_tokens or new_tokens, template=template)
    limited = runtime.requests.resolve_options(limited)
    runtime.requests.create_prompt_builder(limited)  # raises for invalid options
    input_tokens = options.max_input_tokens or min(limited.max_input_tokens or 0, SERVER_DEFAULTS["max_input_tokens"])
    return dataclasses.replace(limited, max_input_tokens=input_tokens)
