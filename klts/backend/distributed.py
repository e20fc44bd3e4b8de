"""Exchanges values between the processes of a `jax.distributed` run."""

import itertools
import json
from typing import Any

import jax
from jax._src.distributed import global_state

_POLL_TIMEOUT_MS = 2000  # Ctrl-C cannot interrupt a poll
_round_numbers = itertools.count()


def gather(value: Any) -> list[Any]:
    """Returns every process's JSON `value`, in process order.

    It uses the coordinator's key-value store and waits without a limit, since a device collective times out while
    another process loads weights. The coordinator ends all processes if one dies.
    """
    if jax.process_count() == 1:
        return [value]
    client: Any = global_state.client
    round_number = next(_round_numbers)
    client.key_value_set(f"klts/{round_number}/{jax.process_index()}", json.dumps(value))
    values = [json.loads(_wait_for_key(client, f"klts/{round_number}/{i}")) for i in range(jax.process_count())]
    if round_number:  # every process has entered this round, so has read the previous one
        client.key_value_delete(f"klts/{round_number - 1}/{jax.process_index()}")
    return values


def _wait_for_key(client: Any, key: str) -> str:
    while True:
        try:
            return client.blocking_key_value_get(key, _POLL_TIMEOUT_MS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
