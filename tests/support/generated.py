"""Environments with random `step` functions, and their comparison with Python.

For more seeds than the tests take: `PYTHONPATH=tests python -m support.generated FIRST COUNT`.
"""

import collections
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import trainer
from support.compiled import assert_same_step, factory_of, module_from
from trainer.envs.compiler.checking import difference
from trainer.envs.compiler.vec_env import CompiledVecEnv
from trainer.envs.vector.group import EnvError

TEMPLATE = """
import math
from collections import deque

import gymnasium as gym
import numpy as np

TABLE = np.array([0.5, -1.25, 3.0, 0.1])
COSTS = {{0: 1, 1: 2.5, 2: -3}}


def limited(value, most=50):
    return value if -most < value < most else value % 7


class Env(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.lasting = 0  # which no reset touches
        self.rate = 0.25

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.total = 0
        self.count = 1
        self.level = np.float32(0.5)
        self.maybe = None
        self.pair = (1, 2)
        self.items = [1, 2]
        self.recent = deque([0], maxlen=3)
        self.floats = self.np_random.normal(size=4)
        self.other = self.floats if self.np_random.random() < 0.5 else self.floats.copy()
        self.singles = np.ones(4, np.float32)
        self.whole = np.arange(4)
        return self.singles, {{}}

    @property
    def doubled(self):
        return 2 * self.total

    def helper(self, a, x, y=1):
{helper}

    def step(self, a):
        self.t += 1
        x, y = 0, self.np_random.random()
{step}
        self.total, self.lasting = limited(self.total), limited(self.lasting)
        return self.other, x, self.total > 40, self.t >= 9, {{"y": y}}
"""
STATE = "lasting total count level maybe pair items recent floats other singles whole".split()

# Each capital letter stands for what the table of that name can make.
LEAVES = {
    "N": """x; y; self.total; self.lasting; self.level; self.rate; self.doubled; self.pair[1];
        0.5; 1e-3; -2.75; 3; True; self.items[-1]; self.recent[0]; I; I; COSTS[a]; TABLE[a];
        (self.maybe or 0); self.np_random.normal(); self.np_random.uniform(-1, 2)""",
    "I": """a; self.t; self.count; 0; 1; 2; -3; 7; len(self.items); self.np_random.integers(-4, 5);
        int(a)""",
    "A": "self.floats; self.other; self.singles; self.whole; TABLE",
    "C": "a == 1; self.t % 2; self.maybe is None; self.np_random.random() < 0.4; x > y",
    "K": "a; -1; 0; 3; self.t % 4",
    "V": "x; y; self.total; self.total; self.lasting; self.level",
    "W": "self.floats; self.other; self.singles",
}
FORMS = {
    "N": """(N + N); (N - N); (N * N); (N / (abs(N) + 1)); (N // 2); (N % 3); (N // 0.75);
        (N % -1.5); (limited(N) ** 2); (-(N + 0)); abs(N); min(N, N); max(N, N); (N if C else N);
        (N or N); float(N); np.float32(N); round(N + 0, 2); math.sin(N); math.sqrt(abs(N));
        np.tanh(N + 0.0); np.clip(N, -1, 2); np.maximum(N, N); A[K]; A.sum(); A.mean(); A.max();
        (A @ A); sum(self.items); max(self.recent); (C * N); I""",
    "I": """(I + I); (I * I); (I - I); (I // 2); (I % 3); (I & 5); int(N); round(N + 0);
        math.floor(N); (I if C else I); A.argmax(); self.whole[K]; int(C)""",
    "A": """(A + A); (A * N); (N - A); (A / 3); np.abs(A); np.clip(A, -2, 2); A[::-1]; A.copy();
        np.roll(A, I); np.where(A > N, A, N); np.array([N, N, I, 1]); A.astype(np.float32);
        np.sin(A); np.minimum(A, N); np.concatenate([A[2:], A[:2]])""",
    "C": """(N < N); (N >= N); (I == I); (I != N); (-1 < N <= 2); (not C); (C and C); (C or C);
        (I in self.items); (A > 0).any(); isinstance(N, int); (self.pair < (I, N))""",
}
STATEMENTS = """V = limited(N); V = limited(N); V += limited(N); V -= I; V *= 0.5; V /= 2;
    self.count = limited(I); x, y = y, x; self.maybe = limited(N) if C else None;
    self.pair = (limited(I), self.pair[0] + y); x, y = self.pair; W[K] = limited(N); W[K] += I;
    self.whole[K] = limited(N); W *= 0.5; W -= np.sign(A); W[1:] = np.clip(A, -9, 9)[:-1];
    self.other = np.clip(A, -9.0, 9.0); self.other = self.floats; self.items.append(limited(N));
    self.items = self.items[-2:]; self.items[0] = limited(N); self.recent.append(limited(N));
    self.np_random.shuffle(self.items); self.whole = (self.whole + I) % 5"""


def _options(text):
    return [option.strip() for option in text.split(";")]


class Writer:
    """Writes one program from a seed."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def filled(self, form, depth):
        """A form with its capital letters replaced."""
        parts = []
        for place, letter in enumerate(form):
            neighbours = form[max(place - 1, 0) : place] + form[place + 1 : place + 2]
            is_hole = letter in LEAVES and not any(map(str.isalpha, neighbours))
            parts.append(self.expression(letter, depth) if is_hole else letter)
        return "".join(parts)

    def expression(self, kind, depth):
        table = FORMS if kind in FORMS and depth > 0 and self.rng.random() < 0.7 else LEAVES
        return self.filled(self.rng.choice(_options(table[kind])), depth - 1)

    def block(self, count, depth, is_in_loop=False):
        return [line for _ in range(count) for line in self.statement(depth, is_in_loop)]

    def statement(self, depth, is_in_loop):
        def under(header, is_loop=False):
            body = self.block(self.rng.randint(1, 2), depth - 1, is_in_loop or is_loop)
            return [self.filled(header, 1), *("    " + line for line in body)]

        draw = self.rng.random()
        if is_in_loop and draw > 0.85:
            return [self.filled("if C: ", 1) + self.rng.choice(["break", "continue"])]
        if depth == 0 or draw > 0.35:
            return [self.filled(self.rng.choice(_options(STATEMENTS)), 2)]
        if draw > 0.25:
            return under("if C:")
        if draw > 0.15:
            return under("if C:") + under("elif C:") + under("else:")
        if draw > 0.04:
            loops = "for _ in range(I % 4):", "for y in list(self.recent):", "for x in (N, I):"
            return under(self.rng.choice(loops), True)
        return under("while self.np_random.random() < 0.5:", True)

    def source(self):
        helper = [*self.block(2, 1), self.filled("if C: return N", 1), self.filled("return N", 2)]
        step = [
            "if self.t > 2: self.total += 0.5  # It starts as a whole number.",
            *self.block(5, 2),
            self.filled("V = limited(self.helper(a, N, y=I))", 1),
            *self.block(3, 1),
        ]
        return TEMPLATE.format(helper=_indented(helper), step=_indented(step))


def _indented(lines):
    return "\n".join(" " * 8 + line for line in lines)


def _stepped(envs, action):
    try:
        return envs.step(action)
    except EnvError as error:
        return error


def outcome(folder, seed, steps=60):
    """'equal', 'both raise', or 'stops' where only compiled code does. A difference is an error."""
    factory = factory_of(module_from(folder, Writer(seed).source()).Env)
    rng = np.random.default_rng(seed)
    with (
        warnings.catch_warnings(action="ignore"),
        CompiledVecEnv(factory, 2) as ours,
        trainer.DummyVecEnv(factory, 2) as theirs,
    ):
        np.testing.assert_equal(ours.reset(seed), theirs.reset(seed))
        for number in range(1, steps + 1):
            action = rng.integers(3, size=2)
            compiled, python = _stepped(ours, action), _stepped(theirs, action)
            if isinstance(python, EnvError):
                assert isinstance(compiled, EnvError), f"only Python raises: {python}"
                return "both raise"
            if isinstance(compiled, EnvError):
                assert "cannot go on in compiled code" in str(compiled), compiled
                return "stops"
            assert_same_step(compiled, python)
            for name in STATE if number % 7 == 0 else ():
                found = difference(ours.call(name), theirs.call(name), (), is_exact=True)
                assert not found, f"{name}{found}"
    return "equal"


def main(first, count):
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                outcomes[outcome(Path(folder), seed)] += 1
            except (AssertionError, trainer.ConfigError) as error:
                outcomes[type(error).__name__] += 1
                print(f"Seed {seed}: {error}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
