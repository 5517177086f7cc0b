"""What stands in the way of compiling, and where in the user's code it is."""

import linecache
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.errors import ConfigError


class Location(NamedTuple):
    """A line of a source file."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Obstacle(Exception):
    """Code that cannot be compiled exactly: what it is, and what to write in its place."""

    def __init__(self, problem: str, advice: str, location: Location | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.advice = advice
        self.location = location

    def __str__(self) -> str:
        what = f"{self.problem[0].upper()}{self.problem[1:]}. {self.advice}"
        if self.location is None:
            return what
        return f"{self.location}: {self.location.text}\n    {what}"


class Reported(Obstacle):
    """Code that depends on an obstacle that is already noted, or on a pass that is void."""

    def __init__(self) -> None:
        super().__init__("this is not compiled", "Write it in a plainer way.")


class Stop(Exception):
    """Raised in our library, it ends the run where going on could differ from Python."""


class CannotCompile(ConfigError):
    """An environment has obstacles. The message lists them all."""

    def __init__(self, name: str, obstacles: Sequence[Obstacle]) -> None:
        self.obstacles = list(obstacles)
        listed = textwrap.indent("\n".join(map(str, obstacles)), "  ")
        super().__init__(
            f"{name} cannot be compiled for NativeVecEnv:\n{listed}\n"
            "It runs as it is on SubprocVecEnv, the default.",
            "train_rl.vec_env_class",
        )


USE_PLAIN_CODE = "Write it with numbers, NumPy arrays and loops, or compute it once in __init__."
_OWN_GENERATOR = (
    "Draw from self.np_random, which every episode seeds: its random, integers, uniform, normal, "
    "choice and shuffle, and most other distributions, compile."
)
_NO_FILES = "Read files in __init__, and write them from a callback."
_NO_CLOCK = "Count steps instead of time. The trainer logs its own speed."
_ADVICE_BY_MODULE = {
    "random": _OWN_GENERATOR,
    "_random": _OWN_GENERATOR,
    "numpy.random": _OWN_GENERATOR,
    "numpy.random._generator": "Build it from the generator's normal, uniform and integers.",
    "numpy.linalg": "For a constant matrix, compute it, or the inverse, once in __init__.",
    "collections": "Use a dict, a defaultdict, a deque or a list.",
    "time": _NO_CLOCK,
    "datetime": "Keep the time as a number, such as hours since the start.",
    "pandas": "Take the columns as arrays in __init__, with .to_numpy(), and index those.",
    "torch": "Take the weights as arrays in __init__, and compute with NumPy.",
    "gin": "Get the configured value in __init__, and keep it in an attribute.",
    "scipy": "Write the formula with NumPy, or tabulate it in __init__.",
    "pygame": "Draw only in render(), and call that only if self.render_mode is 'human'.",
    "io": _NO_FILES,
    "_io": _NO_FILES,
    "os": _NO_FILES,
    "posix": _NO_FILES,
    "pathlib": _NO_FILES,
    "json": _NO_FILES,
    "csv": _NO_FILES,
}


def module_of(thing: Any) -> str:
    """The name of the module that a function, a class or an object's class comes from."""
    owner = getattr(thing, "__objclass__", None) or getattr(thing, "__self__", None)
    name = getattr(thing, "__module__", None) or getattr(owner, "__module__", None)
    return name if isinstance(name, str) else type(thing if owner is None else owner).__module__


def name_of(thing: Any) -> str:
    """A function or a class as a user would write it."""
    name = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", None)
    name = name or type(thing).__qualname__
    module = module_of(thing)
    if module.startswith("numpy.random"):
        return f"np.random.{name.removeprefix('RandomState.')}"
    if module.startswith(("numpy.linalg", "numpy.fft")):
        return f"np.{module.split('.')[1]}.{name}"
    package = module.partition(".")[0].lstrip("_")
    if package == "builtins":
        return name
    return f"{'np' if package == 'numpy' else package}.{name.removeprefix('Random.')}"


def unsupported(thing: Any) -> Obstacle:
    """The obstacle that a function or a class of some library is."""
    module = module_of(thing)
    advice = USE_PLAIN_CODE
    for prefix, text in _ADVICE_BY_MODULE.items():
        if module == prefix or module.startswith(f"{prefix}."):
            advice = text
    return Obstacle(f"`{name_of(thing)}` is not compiled", advice)
