"""Lines of Python, each of which must give the same value, type and draws compiled as in Python.

They are in snippets.txt, in groups. A line is an expression, or statements that end in
one after `=>`. In it, `;;` starts a new line.
"""

import re
from pathlib import Path

import numpy as np

import trainer
from support.compiled import factory_of, module_from
from trainer.envs.compiler.checking import difference
from trainer.envs.compiler.vec_env import CompiledVecEnv

HEADER = """
import bisect, copy, dataclasses, enum, functools, heapq, itertools, math, operator, types
from collections import OrderedDict, defaultdict, deque, namedtuple

import gymnasium as gym
import numpy as np

Point = namedtuple("Point", "x y")
Color = enum.Enum("Color", {"RED": 0, "GREEN": 1, "BLUE": 2})
Move = enum.IntEnum("Move", {"LEFT": 0, "STAY": 1, "RIGHT": 2})
TABLE = np.arange(12.0).reshape(3, 4) / 7
COSTS = {"a": 1, "b": 2.5, "c": 4}
MAP = ["S.#", ".#.", "..G"]
LETTERS = np.array([list(row) for row in MAP])
WALLS = {(r, c) for r in range(5) for c in range(5) if (r + c) % 2}

@dataclasses.dataclass
class Item:
    size: int
    worth: float = 1.0
    tags: list = dataclasses.field(default_factory=list)

@dataclasses.dataclass(frozen=True, order=True)
class Cell:
    row: int
    column: int

class Vector:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(self.x * factor, self.y * factor)

@functools.cache
def twice(n):
    return 2 * n

def scaled(value, *more, by=2, **named):
    return value * by + sum(more) + len(named)

class Env(gym.Env):
    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}
"""
# What a line can use. Each is drawn anew for each line that names it.
INPUTS = {
    "i": "int(rng.integers(-9, 10))",
    "j": "int(rng.integers(1, 6))",
    "n": "rng.integers(-9, 10)",
    "b": "np.int8(rng.integers(-128, 128))",
    "x": "rng.normal(0, 3)",
    "y": "rng.uniform(0.1, 4)",
    "f": "np.float32(rng.normal())",
    "u": "(0 if rng.random() < 0.5 else rng.normal())",
    "v": "rng.normal(size=5)",
    "w": "rng.random(5).astype(np.float32)",
    "k": "rng.integers(-3, 4, 5)",
    "big": "rng.normal(size=200)",
    "m": "rng.integers(0, 4, (3, 4))",
    "g": "rng.normal(size=(3, 4))",
    "xs": "[int(rng.integers(5)) for _ in range(rng.integers(1, 7))]",
}


def source_of(lines):
    text = HEADER
    for number, line in enumerate(lines):
        used = [name for name in INPUTS if re.search(rf"\b{name}\b", line)]
        statements, _, result = line.rpartition("=>")
        body = [f"{name} = {INPUTS[name]}" for name in used]
        body += [part.removeprefix(" ").rstrip() for part in statements.split(";;") if part]
        text += f"\n    def line{number}(self, a, rng):\n"
        text += "".join(f"        {part}\n" for part in [*body, f"return {result.strip()}"])
    text += "\n    def step(self, a):\n"
    for number in range(len(lines)):
        text += f"        self.out{number} = self.line{number}(a, self.np_random)\n"
    return text + "        return 0, 0.0, False, False, {}\n"


def first_difference(folder, lines, steps=25):
    factory = factory_of(module_from(folder, source_of(lines)).Env)
    with CompiledVecEnv(factory, 1) as ours, trainer.DummyVecEnv(factory, 1) as theirs:
        ours.reset(3)
        theirs.reset(3)
        opened = ours.program.module.facts.heap_classes
        for number in range(steps):
            ours.step(np.array([number % 3]))
            theirs.step(np.array([number % 3]))
            for place, line in enumerate(lines):
                (a,), (b,) = ours.call(f"out{place}"), theirs.call(f"out{place}")
                if found := difference(a, b, opened, is_exact=True):
                    return f"{line}: the result{found}"
    return None


def _groups():
    blocks = Path(__file__).with_suffix(".txt").read_text().split("\n\n")
    return {title[2:]: lines for title, *lines in map(str.splitlines, blocks)}


GROUPS = _groups()
