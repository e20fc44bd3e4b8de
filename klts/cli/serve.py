"""klts serve."""

from typing import Any

import click

from klts.cli import flags
from klts.defaults import SERVER_DEFAULTS

_EXAMPLES = """
klts serve --model HuggingFaceTB/SmolLM2-360M-Instruct
KLTS_API_KEY=secret klts serve --host 0.0.0.0 --port 8080 --no-judge
"""


def _limit_option(name: str, text: str) -> flags.Decorator:
    default = SERVER_DEFAULTS[name]
    return click.option(
        f"--{name.replace('_', '-')}", type=click.IntRange(1), default=default, help=text, show_default=True
    )


@click.command(cls=flags.GinCommand, epilog=flags.format_examples(_EXAMPLES))
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but a loopback address needs --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="KLTS_API_KEY", show_envvar=True, help="The bearer token that requests must have.")
@_limit_option("max_requests", "Running and waiting; further ones get 429.")
@_limit_option("max_body_bytes", "A larger request gets 413.")
@flags.model_without_length
@click.option(
    "--max-input-tokens",
    type=int,
    help=f"A longer prompt is refused. [default: the model's, up to {SERVER_DEFAULTS['max_input_tokens']}]",
)
@click.option(
    "--max-new-tokens",
    type=int,
    help=f"The most that a request may ask. [default: {SERVER_DEFAULTS['max_new_tokens']}]",
)
@flags.judge
@click.option("--no-judge", is_flag=True, help="Load no judge, and refuse select and cite.")
@flags.performance
def command(host: str, port: int, no_judge: bool, api_key: str | None = None, **given: Any) -> None:
    """Serve OpenAI's chat completions, guided by each request's extra field `source`."""
    from klts.config import Options
    from klts.errors import KltsError
    from klts.judging.model_judge import find_judge
    from klts.runtime import ModelRuntime

    try:
        from klts.server.main import bind_socket, serve
    except ModuleNotFoundError as error:
        raise KltsError(f"the server needs {error.name}; install klts with the extra serve") from error

    limits, model = flags.pop_options(given, "max_requests", "max_body_bytes"), flags.pop_options(given, *flags.MODEL)
    judge_name, judge_format = given.pop("judge", None), given.pop("judge_format", None)
    if no_judge and (judge_name or judge_format):
        raise KltsError("--no-judge excludes --judge and --judge-format")
    options = Options(**given)
    with bind_socket(host, port, api_key) as listener:
        runtime = ModelRuntime.from_pretrained(**model)
        judge = None if no_judge else find_judge(judge_name, judge_format, runtime)
        serve(listener, runtime, options, judge, api_key=api_key, **limits)
