"""Read gin text into statements that know their file and line. Imports and binds nothing."""

import codecs
import copy
import dataclasses
import io
import os
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from trainer.errors import ConfigError, suggestion

_MAX_BYTES = 1 << 20
FROM_PYTHON = "# Given from Python: "  # in config.gin, before a setting that gin cannot express


@dataclasses.dataclass(frozen=True)
class GinReference:
    name: str  # with its scope, if any
    called: bool


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str


class Binding(NamedTuple):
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
        self._open_files: list[Path] = []

    def add_file(self, name: str, where: str = "--config_file") -> None:
        path = self._find(name, where)
        if path.resolve() in self._open_files:
            cycle = " -> ".join(file.name for file in [*self._open_files, path])
            raise ConfigError(f"{where}: files include each other ({cycle}). Remove one include.")
        if path.resolve().parent not in self.folders:
            self.folders.append(path.resolve().parent)
        self._open_files.append(path.resolve())
        self.add_text(_decode(path), str(path), numbered=True)
        self._open_files.pop()

    def add_text(self, text: str, source: str, numbered: bool = False) -> None:
        def at(line: int | None) -> str:
            return f"{source}:{line}" if numbered else source

        self.unwritten.update(re.findall(rf"(?m)^{FROM_PYTHON}(\S+) = (.*)", text))
        for statement in _parse(text, at):
            where = at(statement.location.line_num)
            if isinstance(statement, config_parser.BindingStatement):
                self.unwritten.pop(f"{statement.selector}.{statement.arg_name}", None)
                binding = Binding(*statement[:4], where)  # type: ignore[call-arg]
                is_tuning = binding.selector == "tune" and binding.parameter
                (self.tuning if is_tuning else self.bindings).append(binding)
            elif isinstance(statement, config_parser.ImportStatement):
                self.imports.append(Import(statement.module, where))
            elif isinstance(statement, config_parser.IncludeStatement):
                self.add_file(statement.filename, where)

    def followed_by(self, *bindings: Binding) -> "Statements":
        other = copy.copy(self)
        other.bindings = [*self.bindings, *bindings]
        return other

    def _find(self, name: str, where: str) -> Path:
        wanted = Path(os.path.expanduser(name))
        folders = [file.parent for file in self._open_files[-1:]] + [Path(), shipped_configs()]
        candidates = [folder / wanted for folder in folders]
        if wanted.parts[:1] == ("configs",):  # as the docs write it, but outside a checkout
            candidates.append(shipped_configs().joinpath(*wanted.parts[1:]))
        for path in candidates:
            # A file may include the shipped config whose name it shares.
            shadows = path.resolve() in self._open_files[-1:] and (folders[-1] / wanted).is_file()
            if (
                os.path.exists(path)
                and not path.is_dir()
                and not (shadows and path != candidates[-1])
            ):
                return path
        if name and wanted.is_dir():
            raise ConfigError(f"{where}: '{name}' is a folder, not a gin file.")
        near = [
            wanted.with_name(f.name) for c in candidates if name for f in c.parent.glob("*.gin")
        ]
        raise ConfigError(f"{where}: there is no file '{name}'.{suggestion(name, map(str, near))}")


def as_text(value: Any) -> str:
    """A binding's value, as it would be written."""
    if isinstance(value, GinReference):
        return f"@{value.name}" + "()" * value.called
    if isinstance(value, Macro):
        return f"%{value.name}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_text(k)}: {as_text(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(as_text, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value)


def shipped_configs() -> Path:
    """configs/ of a checkout, or the copy that is installed inside the package."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}).") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path}: a gin file can be at most {_MAX_BYTES >> 20} MiB.")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise ConfigError(f"{path}: this is not a text file (UTF-8, UTF-16 or Windows-1252).")


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> GinReference:
        return GinReference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


_BLOCK_HEADER = re.compile(r"[\w./]+\s*:\s*(#.*)?$")
_BLOCK_ITEM = re.compile(r"\w+\s*=")
_STRING_OR_ODD_SPACE = re.compile(r"""('[^']*'|"[^"]*")|[\xa0\u2000-\u200b\u202f\ufeff]""")


def _tidy(text: str) -> list[str]:
    """The lines, indented only inside a `Name:` block, and with plain spaces outside strings."""
    lines, in_block, in_long_string = [], False, False
    for line in re.split(r"\r\n|\r|\n", text):
        if not in_long_string:
            line = _STRING_OR_ODD_SPACE.sub(lambda match: match[1] or " ", line)
            bare = line.lstrip()
            is_item = in_block and bare != line and bool(_BLOCK_ITEM.match(bare))
            if re.match(r"[A-Za-z_][\w./]*\s*[=:]|import |include ", bare) and not is_item:
                in_block = bool(_BLOCK_HEADER.match(bare))
            line = "  " + bare if is_item else bare
        in_long_string ^= (line.count("'''") + line.count('"""')) % 2 == 1
        lines.append(line)
    return lines


def _parse(text: str, at: Any) -> Iterator[Any]:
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
