"""Flags that several commands share, and the gin macros that can replace any flag."""

import logging
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from klts.defaults import (
    CANDIDATES_PER_SAMPLE,
    DEFAULT_CHAT_NEW_TOKENS,
    DEFAULT_MODEL,
    DEFAULT_NEW_TOKENS,
    DEFAULTS,
    SELECTION_DEFAULTS,
)
from klts.errors import KltsError, make_unknown_name_error

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)
# Any flag's name in capitals is a macro. These have other names in T5X.
_MACRO_NAMES = {"decoding_fn": "guide", "NUM_DECODES": "num_samples", "INPUT_FILE": "file"}
# The sections of --help, with the names of their flags. Any other flag is under Options.
_SECTIONS = {
    "Options": "",
    "Input": "source source_file query field limit dataset passages language split",
    "Output": "output html csv overwrite compare show_prompts",
    "Model and prompt": "model revision vocabulary template chat max_input_tokens",
    "Guidance": "guide sigma alpha alpha_floor theta",
    "Sampling": "num_samples temperature top_p top_k min_p max_new_tokens min_new_tokens stop seed",
    "Selection and judging": "select max_candidates cite judge judge_format no_judge",
    "Speed and memory": "dtype batch_size speculative_tokens kv_cache_bytes shard_weights",
    "Several processes": "distributed coordinator num_processes process_id",
    "Other": "gin_file",
}


class GinCommand(click.Command):
    """Takes `--gin_file` and `--gin.NAME=VALUE` as T5X does. A flag beats a macro, and a macro a file."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        note = "A preset of macros, such as SIGMA = 0.5; --gin.NAME=VALUE sets one."
        self.params += [
            click.Option(["--gin_file", "--gin-file"], multiple=True, metavar="FILE", help=note),
            click.Option(["--gin_bindings"], multiple=True, hidden=True),
        ]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in _SECTIONS}
        for parameter in self.get_params(ctx):
            title = next((title for title, names in _SECTIONS.items() if parameter.name in names.split()), "Options")
            if isinstance(parameter, click.Option) and (entry := parameter.get_help_record(ctx)):
                sections[title].append(entry)
        for title, entries in sections.items():
            if entries:
                with formatter.section(title):
                    formatter.write_dl(entries, col_max=28)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        prefix = "--gin."
        plain = [f"--gin_bindings={a.removeprefix(prefix)}" if a.startswith(prefix) else a for a in args]
        return super().parse_args(ctx, plain)

    def invoke(self, ctx: click.Context) -> Any:
        files, bindings = ctx.params.pop("gin_file"), ctx.params.pop("gin_bindings")
        if files or bindings:
            self._apply_macros(ctx, files, bindings)
        ctx.ensure_object(dict).update(ctx.params)
        # What is not given is left to the library's defaults.
        ctx.params = {name: value for name, value in ctx.params.items() if value is not None and value != ()}
        return super().invoke(ctx)

    def _apply_macros(self, ctx: click.Context, files: list[str], bindings: list[str]) -> None:
        from klts.presets import read_macros

        names = {name.upper(): name for name in ctx.params}
        names |= {macro: name for macro, name in _MACRO_NAMES.items() if name in ctx.params}
        flags, typed = (
            {flag.name: flag for flag in self.params},
            [b.partition("=")[0].strip() for b in bindings],
        )
        for macro, value in read_macros(files, bindings).items():
            name = names.get(macro, "")
            if not name and macro in typed:
                raise make_unknown_name_error("macro", macro, names)
            if not name and not macro.startswith("_"):  # it may be there for T5X, or for another command
                logging.getLogger("klts").warning(f"{ctx.info_name} has no use for the macro {macro}")
            if name and ctx.get_parameter_source(name) != click.core.ParameterSource.COMMANDLINE:
                ctx.params[name] = _convert_macro(ctx, flags[name], value)


def _convert_macro(ctx: click.Context, flag: click.Parameter, value: Any) -> Any:
    """Reads a macro as if it had been typed after the flag."""
    if value is None or flag.name == "grid":
        return value
    if isinstance(value, list | tuple) and flag.name == "sigma":
        value = ",".join(map(str, value))
    if flag.multiple:
        return tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    return flag.type_cast_value(ctx, str(value))


def format_examples(commands: str) -> str:
    """Returns a help epilog, in a paragraph that click does not rewrap."""
    return "\b\nExamples:" + textwrap.indent(commands, "  ")


def pop_options(values: dict[str, Any], *names: str) -> dict[str, Any]:
    """Removes and returns those of the named flags that were given."""
    return {name: values.pop(name) for name in names if name in values}


def parse_field_mappings(texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise KltsError(f"--field takes OURS=THEIRS, such as source=article, not {text!r}")
    return {name.strip().lower(): file_name for name, _, file_name in (text.partition("=") for text in texts)}


def _unescape_stops(ctx: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    characters = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
    return tuple(re.sub(r"\\([ntr\\])", lambda match: characters[match[1]], text) for text in texts)


def compose_decorators(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


field = click.option("--field", multiple=True, metavar="OURS=THEIRS", help="Another name, as in source=article.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an output that is there already.")
seed = click.option("--seed", type=int, help=f"[default: {DEFAULTS['seed']}]")

data = compose_decorators(
    field,
    click.option("--limit", type=click.IntRange(min=1), help="Take only the first so many records."),
    click.option("--dataset", type=click.Choice(["qrecc", "xlsum"]), help="FILE has this published layout."),
    click.option("--passages", metavar="PATH", help="QReCC's passage collection: a file or a directory."),
    click.option("--language", help="The language to take from a directory of XL-Sum files."),
    click.option("--split", help="The split to take from it. [default: val]"),
)
DATA = ("field", "limit", "dataset", "passages", "language", "split")

vocabulary = click.option(
    "--vocabulary", metavar="FILE", help="A T5X checkpoint's SentencePiece model. [default: beside it, or in its gin]"
)
model_without_length = compose_decorators(
    click.option("--model", help=f"A Hugging Face name, a directory or a T5X checkpoint. [default: {DEFAULT_MODEL}]"),
    click.option("--revision", help="A branch, tag or commit of the model."),
    vocabulary,
    click.option("--shard-weights", is_flag=True, help="Shard the weights over the devices, not the batch."),
    click.option("--template", metavar="NAME|FILE", help="qa, conversation, summary or a Jinja file."),
    click.option("--chat/--no-chat", default=None, help="Use the chat template. [default: if the model has one]"),
)
model = compose_decorators(
    model_without_length,
    click.option("--max-input-tokens", type=int, help="Longer prompts lose source. [default: the model's]"),
)
MODEL = ("model", "revision", "vocabulary", "dtype", "shard_weights", "kv_cache_bytes")

performance = compose_decorators(
    click.option("--dtype", help="float32 or bfloat16. [default: float32 on a CPU, else bfloat16]"),
    click.option("--kv-cache-bytes", type=int, help="Memory for running batches. [default: a third of what is free]"),
    click.option("--batch-size", type=int, help="Prompts decoded at once. [default: fitted to their length]"),
    click.option(
        "--speculative-tokens",
        type=int,
        help="The draft length; 0 is off. [default: by what it gains]",
    ),
)
sampling = compose_decorators(
    click.option(
        "--temperature",
        type=float,
        help=f"Before guidance lowers it; 0 is greedy. [default: {DEFAULTS['temperature']}]",
    ),
    click.option("--top-p", type=float, help=f"1 is off, 0 is greedy. [default: {DEFAULTS['top_p']}]"),
    click.option("--top-k", type=int, help=f"0 is off. [default: {DEFAULTS['top_k']}]"),
    click.option("--min-p", type=float, help=f"0 is off. [default: {DEFAULTS['min_p']}]"),
    click.option("--num-samples", type=int, help="Samples of each record."),
    click.option(
        "--max-new-tokens",
        type=int,
        help=f"[default: {DEFAULT_CHAT_NEW_TOKENS} for a chat model, else {DEFAULT_NEW_TOKENS}]",
    ),
    click.option("--min-new-tokens", type=int, help=f"[default: {DEFAULTS['min_new_tokens']}]"),
    click.option(
        "--stop",
        multiple=True,
        callback=_unescape_stops,
        help=r"Text that ends a response, with \n and \t as escapes. Repeatable.",
    ),
    performance,
    seed,
)

guidance = compose_decorators(
    click.option(
        "--guide",
        help=f"kl, kl_contrast, baseline, cad, adacad or entropy. [default: {DEFAULTS['guide']}; "
        f"with --select, {SELECTION_DEFAULTS['guide']}]",
    ),
    click.option(
        "--sigma",
        type=float,
        help="The KL that halves the temperature; inf is off. [default: the template's]",
    ),
    click.option("--alpha", type=float, help=f"The contrast in cad and kl_contrast. [default: {DEFAULTS['alpha']}]"),
    click.option("--alpha-floor", type=float, help=f"The least weight in adacad. [default: {DEFAULTS['alpha_floor']}]"),
    click.option("--theta", type=float, help=f"The strength of the entropy guide. [default: {DEFAULTS['theta']}]"),
)

judge = compose_decorators(
    click.option("--judge", help=f"A T5, a chat model, or module:function. [default: {DEFAULT_MODEL}]"),
    click.option("--judge-format", type=click.Choice(["flan", "true", "chat"]), help="[default: by the judge]"),
)
cite = click.option("--cite", is_flag=True, help="Give each sentence's support, and the source span that supports it.")
selection = compose_decorators(
    click.option("--select", is_flag=True, help="Keep the best of many candidates: supported, relevant and distinct."),
    click.option(
        "--max-candidates", type=int, help=f"For one record. [default: {CANDIDATES_PER_SAMPLE} times --num-samples]"
    ),
)
