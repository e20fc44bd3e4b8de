"""Reads gin files with gin's parser, without gin's global state or the modules that they import."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin
from gin.config_parser import BindingStatement, ConfigParser, IncludeStatement

from klts.errors import KltsError, get_first_line, make_unknown_name_error


@dataclasses.dataclass(frozen=True)
class Reference:
    """An unresolved `%name` or `@name`."""

    text: str


class GinConfig(gin.config_parser.ParserDelegate):
    """The macros and parameter bindings of gin files. As in gin, a macro is looked up when it is used.

    Args:
      macros_only: for a preset. It refuses other statements, and follows includes.
    """

    def __init__(self, macros_only: bool) -> None:
        self.macros: dict[str, Any] = {}  # by name, including any scope
        self.parameters: dict[str, Any] = {}  # the last binding of each parameter name, for any function
        self._macros_only = macros_only

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(f"@{scoped_configurable_name}")

    def macro(self, macro_name: str) -> Reference:
        return Reference(f"%{macro_name}")

    def parse_file(self, path: Path) -> None:
        self.parse(path.read_bytes().decode("utf-8-sig", "replace"), str(path))

    def parse(self, text: str, origin: str) -> None:
        try:
            for statement in ConfigParser(text, self):
                self._add_statement(statement)
        except Exception as error:  # gin lets the errors of Python's tokenizer through
            raise KltsError(f"{origin}: {get_first_line(error)}") from error

    def resolve(self, value: Any, resolving: tuple[str, ...] = ()) -> Any:
        """Replaces the macros in `value`. Raises for one that is unset or circular, and for an `@` reference."""
        if isinstance(value, list | tuple):
            return type(value)(self.resolve(item, resolving) for item in value)
        if isinstance(value, dict):
            return {self.resolve(key, resolving): self.resolve(item, resolving) for key, item in value.items()}
        if not isinstance(value, Reference):
            return value
        if value.text.startswith("@"):
            raise KltsError(f"{value.text} needs T5X; klts reads only literals and macros")
        if value.text in resolving or value.text[1:] not in self.macros:
            raise KltsError(f"{value.text} {'refers to itself' if value.text in resolving else 'is not set'}")
        return self.resolve(self.macros[value.text[1:]], (*resolving, value.text))

    def _add_statement(self, statement: Any) -> None:
        is_binding = isinstance(statement, BindingStatement)
        if is_binding and not statement.arg_name:
            self.macros["/".join(filter(None, [statement.scope, statement.selector]))] = statement.value
        elif is_binding and statement.selector in ("macro", "gin.macro"):  # the long form: NAME/macro.value = 1
            self.macros[statement.scope] = statement.value
        elif self._macros_only and isinstance(statement, IncludeStatement):
            self.parse_file(find_preset(statement.filename))
        elif self._macros_only:
            raise KltsError(f"line {statement.location.line_num}: a preset holds only NAME = value")
        elif is_binding:
            self.parameters[statement.arg_name] = statement.value


def find_preset(name: str) -> Path:
    """Returns a gin file on disk, or else a shipped one: `paper`, `configs/paper.gin` or `klts/configs/paper.gin`."""
    path, package = Path(name), Path(__file__).parent
    if path.is_file():
        return path
    # A wheel has the directory inside the package, and a checkout beside it.
    directory = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {file.stem: file for file in directory.glob("*.gin")}
    if path.stem in shipped and path.parent.as_posix() in (".", "configs", "klts/configs"):
        return shipped[path.stem]
    raise make_unknown_name_error("gin file", name, sorted(shipped))


def read_macros(files: Sequence[str], bindings: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the macros that `files` and then the `NAME=VALUE` strings in `bindings` set."""
    config = GinConfig(macros_only=True)
    for name in files:
        config.parse_file(find_preset(name))
    for binding in bindings:
        name, _, value = (part.strip() for part in binding.partition("="))
        is_bare_word = re.fullmatch(r"(?:[^\W\d]|\.*/)[\w./-]*", value) and value not in ("True", "False", "None")
        config.parse(f"{name} = {value!r}" if is_bare_word else binding, f"--gin.{binding}")
    try:
        return config.resolve(config.macros)
    except KltsError as error:
        raise KltsError(f"{', '.join(files) or '--gin'}: {error}") from error
