"""Read gin text into statements that know their file and line. Imports and binds nothing."""

import contextlib
import copy
import dataclasses
import io
import os
import re
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from trainer.config.other_trainers import hint_for
from trainer.errors import ConfigError, suggestion

_MAX_BYTES = 1 << 20
# With "ascii" among them, the library stops at the first of it and UTF-8 that reads well.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
FROM_PYTHON = "# Given from Python: "  # in config.gin, before a setting that gin cannot express


@dataclasses.dataclass(frozen=True)
class GinReference:
    """A parsed `@name` or `@name()`, before gin has looked the name up."""

    name: str  # with its scope, if any
    called: bool


@dataclasses.dataclass(frozen=True)
class Macro:
    """A parsed `%name`."""

    name: str


class Binding(NamedTuple):
    """A statement `scope/selector.parameter = value`."""

    scope: str
    selector: str
    parameter: str  # empty where the statement defines a macro
    value: Any
    where: str  # 'run.gin:7', or the flag that gave it

    @property
    def name(self) -> str:
        """What stands left of the equals sign."""
        return f"{self.scope}/{self.selector}.{self.parameter}".strip("/.")


class Import(NamedTuple):
    """A statement `import module`."""

    module: str
    where: str


class Statements:
    """Everything that a list of files and strings says, in order, with includes followed."""

    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        self.tuning: list[Binding] = []  # `tune.…`, which only that command reads
        self.imports: list[Import] = []
        self.folders: list[Path] = []  # of the files that were read
        self.unwritten: dict[str, str] = {}  # such settings that nothing has bound since
        self.hint = ""  # for any error in them, if they were written for another trainer
        self._open_files: list[Path] = []

    def add_file(self, name: str, where: str = "--config_file") -> None:
        """Read a gin file. `where` is the flag or the include that named it, for errors."""
        path = self._find(name, where)
        if path.resolve() in self._open_files:
            cycle = " -> ".join(file.name for file in [*self._open_files, path])
            raise ConfigError(f"{where}: files include each other ({cycle}). Remove one include.")
        if path.resolve().parent not in self.folders:
            self.folders.append(path.resolve().parent)
        self._open_files.append(path.resolve())
        self.add_text(_read_text(path), str(path), numbered=True)
        self._open_files.pop()

    def add_text(self, text: str, source: str, numbered: bool = False) -> None:
        """Read gin text. Errors name `source`, and the line too if `numbered`."""
        self.hint = self.hint or hint_for(text)
        with self.hinting():
            self._add_statements(text, source, numbered)

    @contextlib.contextmanager
    def hinting(self) -> Iterator[None]:
        """Inside the block, an error gains the `hint`."""
        try:
            yield
        except ConfigError as error:
            if error.message.endswith(self.hint):
                raise
            raise ConfigError(error.message + self.hint, error.setting) from None

    def _add_statements(self, text: str, source: str, numbered: bool) -> None:
        def at(line: int | None) -> str:
            return f"{source}:{line}" if numbered else source

        self.unwritten.update(re.findall(rf"(?m)^{FROM_PYTHON}(\S+) = (.*)", text))
        for statement in _parse(text, at):
            where = at(statement.location.line_num)
            if isinstance(statement, config_parser.BindingStatement):
                self.unwritten.pop(f"{statement.selector}.{statement.arg_name}", None)
                scope, selector, parameter, value, _ = statement
                binding = Binding(scope, selector, parameter, value, where)
                if selector == "tune" and parameter:
                    self.tuning.append(binding)
                else:
                    self.bindings.append(binding)
            elif isinstance(statement, config_parser.ImportStatement):
                self.imports.append(Import(statement.module, where))
            elif isinstance(statement, config_parser.IncludeStatement):
                self.add_file(statement.filename, where)

    def followed_by(self, *bindings: Binding) -> "Statements":
        """A copy with these bindings at its end, where they win."""
        other = copy.copy(self)
        other.bindings = [*self.bindings, *bindings]
        return other

    def _find(self, name: str, where: str) -> Path:
        """The file's path: beside the file that includes it, here, or among the shipped ones."""
        wanted = Path(os.path.expanduser(name))
        including = self._open_files[-1:]
        folders = [*(file.parent for file in including), Path(), shipped_configs()]
        candidates = [folder / wanted for folder in folders]
        if wanted.parts[:1] == ("configs",):  # as the docs write it, but outside a checkout
            candidates.append(shipped_configs().joinpath(*wanted.parts[1:]))
        is_shipped = (shipped_configs() / wanted).is_file()
        for path in candidates:
            # A file may include the shipped config whose name it shares.
            if is_shipped and path.resolve() in including and path != candidates[-1]:
                continue
            if os.path.exists(path) and not path.is_dir():
                return path
        if name and wanted.is_dir():
            raise ConfigError(f"{where}: '{name}' is a folder, not a gin file.")
        near = [
            wanted.with_name(file.name)
            for candidate in (candidates if name else [])
            for file in candidate.parent.glob("*.gin")
        ]
        raise ConfigError(f"{where}: there is no file '{name}'.{suggestion(name, map(str, near))}")


def as_text(value: Any) -> str:
    """A binding's value, as it would be written."""
    if isinstance(value, GinReference):
        return f"@{value.name}()" if value.called else f"@{value.name}"
    if isinstance(value, Macro):
        return f"%{value.name}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_text(k)}: {as_text(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return sequence_text(value, [as_text(item) for item in value])
    return repr(value)


def sequence_text(sequence: list[Any] | tuple[Any, ...], items: list[str]) -> str:
    """The texts of a list's or a tuple's items, in its kind of brackets."""
    if isinstance(sequence, list):
        return f"[{', '.join(items)}]"
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def shipped_configs() -> Path:
    """The folder of shipped configs: a checkout's, or the copy inside the installed package."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _read_text(path: Path) -> str:
    import charset_normalizer  # here, because workers import this module and read no file

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}).") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path}: a gin file can be at most {_MAX_BYTES >> 20} MiB.")
    text = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if text is None:
        raise ConfigError(f"{path}: this is not a text file (UTF-8, UTF-16 or Windows-1252).")
    return str(text)


class _Delegate(config_parser.ParserDelegate):
    """Has gin's parser keep references and macros as names, and look nothing up."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> GinReference:
        return GinReference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


_BLOCK_HEADER = re.compile(r"[\w./]+\s*:\s*(#.*)?$")
_BLOCK_ITEM = re.compile(r"\w+\s*=")
_STRING_OR_ODD_SPACE = re.compile(r"""('[^']*'|"[^"]*")|[\xa0\u2000-\u200b\u202f\ufeff]""")


def _tidy(text: str) -> list[str]:
    """The lines, indented only inside a `Name:` block, and with plain spaces outside strings."""
    lines = []
    in_block = False
    in_long_string = False
    for line in re.split(r"\r\n|\r|\n", text):
        if not in_long_string:
            line = _STRING_OR_ODD_SPACE.sub(lambda match: match[1] or " ", line)
            bare = line.lstrip()
            is_item = in_block and bare != line and bool(_BLOCK_ITEM.match(bare))
            if re.match(r"[A-Za-z_][\w./]*\s*[=:]|import |include ", bare) and not is_item:
                in_block = bool(_BLOCK_HEADER.match(bare))
            line = "  " + bare if is_item else bare
        if (line.count("'''") + line.count('"""')) % 2 == 1:
            in_long_string = not in_long_string
        lines.append(line)
    return lines


def _parse(text: str, at: Callable[[int], str]) -> Iterator[Any]:
    """Gin's statements. `at` gives the place of a line number, for errors."""
    lines = _tidy(text)
    done = 0  # the last line known to be good
    try:
        parser = config_parser.ConfigParser(io.StringIO("\n".join(lines) + "\n"), _Delegate())
        for statement in parser:
            yield statement
            done = parser.current_token.start[0] - 1
    except (SyntaxError, tokenize.TokenError, TypeError, RecursionError) as error:
        content = [n for n in range(done, len(lines)) if lines[n].strip()[:1] not in ("", "#")]
        start = content[0] + 1 if content else len(lines)
        number = getattr(error, "lineno", None) or start
        # A bracket left open is noticed only in a later statement, or at the end of the file.
        if number > len(lines) or (number > start and "=" in lines[number - 1]):
            number = start
        line = lines[number - 1].strip()
        raise ConfigError(f"{at(number)}: cannot read `{line}`. {_advice(line)}") from None


def _advice(line: str) -> str:
    """What to write in place of a line that gin cannot read."""
    key, equals, value = (part.strip() for part in line.split("#")[0].partition("="))
    if re.search(r"[\x00-\x08\x0e-\x1f]", line):
        return "It holds control characters, such as a terminal's colour codes."
    if re.search("[‘’“”]", line):
        return "Use straight quotes (') in place of curly ones."
    if key.startswith("include"):
        return "Write: include 'other.gin'"
    if not equals and re.match(r"[\w./]+\s*:|[\w./]+\s+\S", key):
        return "A binding is written: Name.parameter = value"
    value = value if equals else key
    if equals and not value:
        return "The value is missing."
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
        return f"Write the number without commas: {value.replace(',', '')}"
    if re.fullmatch(r"-?\d+,\d+([eE]-?\d+)?", value):
        return f"Use a decimal point ({value.replace(',', '.')}), or brackets for a list."
    if value.lower() in ("true", "false", "none", "null"):
        return f"Write {value.lower().replace('null', 'none').capitalize()}."
    if sum(map(value.count, "([{")) != sum(map(value.count, ")]}")):
        return "Its brackets do not match."
    if value.count("'") % 2 or value.count('"') % 2:
        return "A quote is not closed."
    if re.match(r"@[\w./]+\(.+\)", value):
        return (
            "A reference takes no arguments: bind each on its own line, as Name.parameter = value"
        )
    if re.fullmatch(r"[\d(%][\w\s.()%]*([-+*/]+[\w\s.()%]+)+", value):
        return "Gin does no arithmetic: write the result."
    if equals and re.fullmatch(r"[A-Za-z_~/.][\w\-./:~ ]*", value):
        return f"Text needs quotes ('{value}'), and a class or function needs an @ (@{value})."
    return (
        "A binding is `Name.parameter = value`; a value is a Python literal, @reference or %macro."
    )
