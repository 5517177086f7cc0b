"""Compiled environments beside their Python."""

import importlib.util
import itertools
import sys
import textwrap

import numpy as np

import trainer
from trainer.envs.compiler.vec_env import CompiledVecEnv
from trainer.envs.factory import EnvFactory

_numbers = itertools.count()


def factory_of(source, kwargs=None, wrappers=(), **more):
    name, kind = (source, None) if isinstance(source, str) else (None, source)
    return EnvFactory.resolve(name, kind, kwargs, wrappers, **more)


def module_from(folder, source):
    """A module with this source, in a file of its own."""
    path = folder / f"generated_{next(_numbers)}.py"
    path.write_text(textwrap.dedent(source))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def legal_actions(spec, obs, rng):
    """A packed action for each environment, at random."""
    n_envs = len(next(iter(obs.values())))
    scores = rng.random((n_envs, sum(spec.choices))) + obs.get("action_mask", 0)
    chosen = (part.argmax(1) for part in np.split(scores, np.cumsum(spec.choices)[:-1], 1))
    columns = []
    for leaf in spec.actions:
        if leaf.kind == "discrete":
            columns += [next(chosen) for _ in leaf.counts]
        else:
            low, high = (np.clip(bound, -9, 9).ravel() for bound in (leaf.low, leaf.high))
            columns += list(rng.uniform(low, high, (n_envs, leaf.size)).T)
    shape, dtype = spec.action_layout()
    return np.stack(columns, 1).astype(dtype).reshape(n_envs, *shape)


def assert_same_step(ours, theirs):
    for name in ("reward", "terminated", "truncated", "obs", "info"):
        np.testing.assert_equal(getattr(ours, name), getattr(theirs, name), name)
    assert list(ours.ended) == list(theirs.ended) and list(ours.episodes) == list(theirs.episodes)
    for name, rows in ours.final_obs.items():
        np.testing.assert_equal(rows[list(ours.ended)], theirs.final_obs[name][list(ours.ended)])


def play_both(factory, steps=300, n_envs=3, info_keys=(), between=None):
    """Step compiled and in Python, and demand the same bits. Returns the compiled backend.

    `between(envs, number)` is called on each of the two before every step.
    """
    rng = np.random.default_rng(0)
    ours, theirs = CompiledVecEnv(factory, n_envs), trainer.DummyVecEnv(factory, n_envs)
    for envs in (ours, theirs):
        envs.track_info(info_keys)
    obs = theirs.reset(7)
    np.testing.assert_equal(ours.reset(7), obs)
    for number in range(steps):
        for envs in (ours, theirs) if between else ():
            between(envs, number)
        action = legal_actions(theirs.spec, obs, rng)
        assert_same_step(ours.step(action), theirs.step(action))
    assert ours.running_episodes() == theirs.running_episodes()
    return ours
