"""Follows a function line by line, to watch the globals, closures and classes that it names."""

import collections
import dataclasses
import dis
import functools
import importlib.util
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainer.accelerate.libraries import is_standard, is_trusted, package_of
from trainer.accelerate.observer import Observer
from trainer.accelerate.python_state.attributes import SPIED_METHODS, AttributeSpy
from trainer.accelerate.python_state.places import ClassAttribute, Field, Place, class_dict
from trainer.accelerate.python_state.state import PythonState
from trainer.accelerate.python_state.symbols import BUILT_INS
from trainer.accelerate.python_state.values import ABSENT

# Globals of trusted libraries that their users change.
_SETTINGS_OF_LIBRARIES = {
    "gin.config": ["_CONFIG"],
    "torch.nn.modules.module": [
        "_global_forward_hooks",
        "_global_forward_pre_hooks",
        "_global_backward_hooks",
        "_global_backward_pre_hooks",
    ],
}
_RESEEDING = ("manual_seed", "seed", "set_rng_state")
_CHECKPOINTING = "torch.utils.checkpoint"  # If its rewinding matters, the first check fails.
# Code that has one of these names can get at a class's attributes without naming them.
_REFLECTION = set("getattr setattr hasattr vars dir __dict__ attrgetter getmembers format".split())
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")


@dataclasses.dataclass
class _Names:
    """Those that one line of code uses."""

    globals: set[str] = dataclasses.field(default_factory=set)
    called: set[str] = dataclasses.field(default_factory=set)  # among the globals
    cells: set[str] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)


class CodeTracer:
    """A trace function for all code but that of trusted libraries. It acts before each line runs.

    A class cannot be spied on as its instances are. So each attribute name that a line uses is
    watched in every class that the function can get at.
    """

    def __init__(self, state: PythonState, spy: AttributeSpy, observer: Observer) -> None:
        self.lines: list[tuple[types.CodeType, int]] = []  # all that ran, in order
        self.ran_users_code = False  # any that is followed, other than the trainer's own
        self._state = state
        self._spy = spy
        self._observer = observer
        self._functions: dict[types.CodeType, list[Any]] = collections.defaultdict(list)
        self._classes: dict[type, dict[str, Any]] = {}  # each with its attributes as found
        self._names: set[str] = set()
        self._sees_all_names = False
        self._nested: set[types.CodeType] = set()  # code of which the run can make functions
        self._libraries: set[str] = set()  # trusted modules that need no further look

    @property
    def last_line(self) -> str:
        """The 'file:line' that ran last, if any did."""
        return "".join(f"{code.co_filename}:{line}" for code, line in self.lines[-1:])

    def add_function(self, function: types.FunctionType, path: str) -> None:
        """Be ready for this function to run."""
        code = function.__code__
        if is_trusted(function.__globals__.get("__name__"), code.co_name):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # an empty cell
                    content = cell.cell_contents
                    self._state.reach(content, path if callable(content) else name)
        elif is_trusted(function.__globals__.get("__name__")):
            self._observer.refuse(f"it calls `{path}`, which a replay cannot repeat")
        else:
            self._functions[code].append(function)
            if vars(function):
                self._state.watch_attributes(vars(function), function.__name__)

    def add_class(self, cls: type) -> None:
        """Watch what the function names in this class and its bases."""
        self._state.reach(type(cls), type(cls).__name__)
        for base in cls.__mro__:
            if base in self._classes or is_trusted(base.__module__):
                continue
            self._classes[base] = dict(vars(base))
            for name, value in self._classes[base].items():
                if isinstance(value, types.FunctionType | staticmethod | classmethod | property):
                    self._state.reach(value, f"{base.__name__}.{name}")
                if self._is_named(name, value):
                    self._watch_in_class(base, name)

    def guard_classes(self) -> None:
        """Once the spy has left them: no class may gain or lose an attribute."""
        identities = self._state.script.identities
        for cls, before in self._classes.items():
            identities.require_size(class_dict(cls), len(vars(cls)), f"the class {cls.__name__}")
            for key, value in vars(cls).items():
                is_unseen = key not in SPIED_METHODS and not self._state.is_watched(cls, key)
                if is_unseen and before.get(key, ABSENT) is not value:
                    self._observer.note_setup(f"it assigns to `{cls.__name__}.{key}`", "")

    def __call__(self, frame: types.FrameType, event: str, arg: Any) -> Callable[..., Any] | None:
        """Python calls this as each frame starts. It returns what follows the frame's lines."""
        module = frame.f_globals.get("__name__", "")
        if module in self._libraries or not self._observer.is_on:
            return None
        if frame.f_code.co_name == "_find_and_load" and "importlib" in module:
            return self._pause_for_import(frame)
        with self._observer.taking_notes():
            if is_trusted(module):
                self._enter_library(frame, module)
                return None
            is_for_user = _is_followed(frame.f_back) or frame.f_code in self._functions
            if is_standard(module) and not is_for_user:
                return None
            self.ran_users_code |= package_of(module) != "trainer"
            self._enter(frame)
        return self._follow

    def _enter_library(self, frame: types.FrameType, module: str) -> None:
        if module != "torch.random":
            self._libraries.add(module)
        elif frame.f_code.co_name in _RESEEDING and _CHECKPOINTING not in self._libraries:
            self._observer.refuse("it sets torch's random generator (seed it once, outside)")
        for name in _SETTINGS_OF_LIBRARIES.get(module, ()):
            self._watch_global(frame, name)

    def _pause_for_import(self, frame: types.FrameType) -> Callable[..., Any]:
        if _is_followed(frame.f_back):
            self._observer.note_setup("it imports a module")
        self._observer.pauses += 1  # with tracing left on, to see the import end

        def resume_at_end(frame: types.FrameType, event: str, arg: Any) -> Callable[..., Any]:
            if event == "return":
                self._observer.pauses -= 1
            return resume_at_end

        return resume_at_end

    def _enter(self, frame: types.FrameType) -> None:
        code, state = frame.f_code, self._state
        if code.co_argcount:  # it may be a method of an object that the run made, or was passed
            first = frame.f_locals.get(code.co_varnames[0])
            if hasattr(type(first), code.co_name):
                state.reach(type(first), type(first).__name__)
        self._add_names({code.co_name})
        if set(code.co_freevars) - {"__class__"} and not (
            code in self._functions or code in self._nested
        ):
            self._observer.refuse(f"it runs `{code.co_name}` by a route that cannot be followed")
        self._nested.update(x for x in code.co_consts if isinstance(x, types.CodeType))
        for function in list(self._functions.get(code, ())):
            state.watch_attributes(vars(function), function.__name__)
            for field in _FUNCTION_FIELDS:
                if getattr(function, field) is not None:
                    descriptor, path = vars(types.FunctionType)[field], f"{code.co_name}.{field}"
                    state.watch(Field(function, descriptor, path), is_read=True)

    def _follow(self, frame: types.FrameType, event: str, arg: Any) -> Callable[..., Any]:
        if event == "line" and self._observer.is_on:
            self.lines.append((frame.f_code, frame.f_lineno))
            if names := _names_by_line(frame.f_code).get(frame.f_lineno):
                with self._observer.taking_notes():
                    self._watch_names(frame, names)
        return self._follow

    def _watch_names(self, frame: types.FrameType, names: _Names) -> None:
        state, code = self._state, frame.f_code
        for name in sorted(names.globals):
            if name in frame.f_globals or name not in frame.f_builtins:
                self._watch_global(frame, name)
            elif state.shows_symbols and name in BUILT_INS and name in names.called:
                state.show(self._watch_global(frame, name), BUILT_INS[name])
            else:
                state.watch(Place(frame.f_builtins, name, name))
        for name in sorted(names.cells):
            for function in list(self._functions.get(code, ())):
                cell = function.__closure__[code.co_freevars.index(name)]
                state.watch(Field(cell, _CELL_CONTENTS, name))
        for name in names.imports:
            if name.startswith("."):
                name = importlib.util.resolve_name(name, frame.f_globals.get("__package__"))
            for part in {name, name.partition(".")[0]}:
                state.reach(sys.modules.get(part), part)
        self._add_names(names.attributes | (names.globals & _REFLECTION))
        if "__getattribute__" in names.attributes and code.co_name not in SPIED_METHODS:
            self._spy.watch_everything()

    def _watch_global(self, frame: types.FrameType, name: str) -> Place:
        return self._state.watch(Place(frame.f_globals, name, name))

    def _add_names(self, names: set[str]) -> None:
        if names <= self._names:
            return
        self._names |= names
        self._sees_all_names = bool(self._names & _REFLECTION)
        for cls, attributes in list(self._classes.items()):
            for name, value in attributes.items():
                if self._is_named(name, value):
                    self._watch_in_class(cls, name)

    def _is_named(self, name: str, value: Any) -> bool:
        if name in SPIED_METHODS or name == "_abc_impl":
            return False
        if name.startswith("__") and name.endswith("__"):  # Python calls these without naming them
            return isinstance(value, types.FunctionType)
        return self._sees_all_names or name in self._names

    def _watch_in_class(self, cls: type, name: str) -> None:
        self._state.watch(ClassAttribute(cls, name, f"{cls.__name__}.{name}"))


def _is_followed(frame: types.FrameType | None) -> bool:
    return frame is not None and isinstance(getattr(frame.f_trace, "__self__", None), CodeTracer)


@functools.lru_cache(maxsize=4096)
def _names_by_line(code: types.CodeType) -> dict[int, _Names]:
    found: dict[Any, _Names] = collections.defaultdict(_Names)
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for number, instruction in enumerate(instructions):
        names = found[instruction.positions and instruction.positions.lineno]
        argument, opname = instruction.argval, instruction.opname
        if opname == "IMPORT_NAME":  # two instructions earlier comes the number of leading dots
            names.imports.add("." * instructions[number - 2].argval + argument)
        elif opname.endswith(("_GLOBAL", "_GLOBALS")) or opname == "LOAD_NAME":
            names.globals.add(argument)
            if opname == "LOAD_GLOBAL" and (instruction.arg or 0) & 1:
                names.called.add(argument)
        elif instruction.opcode in dis.hasname:
            names.attributes.add(argument)
        elif instruction.opcode in dis.hasfree or instruction.opcode in dis.haslocal:
            variables = argument if isinstance(argument, tuple) else [argument]
            names.cells.update(name for name in variables if name in code.co_freevars)
    return dict(found)
