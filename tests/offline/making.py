"""Small datasets, short offline runs, and what a ring holds as plain lists."""

import contextlib
import functools

import numpy as np

import trainer
from support.envs import Walk
from support.runs import held, train
from trainer.experience.datasets.formats import open_dataset, reading
from trainer.experience.datasets.loading import load
from trainer.experience.ring import Experience

COLUMNS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
OFFLINE = [(name, d) for name in ("BC", "CQL", "IQL") for d in (True, False)] + [("TD3", False)]


def played(env=None, rows=150, seed=0, choose=None):
    """D4RL's arrays, from random actions. They may end in mid-episode."""
    env, steps = env or Walk(), []
    env.action_space.seed(seed + 1000)
    obs = env.reset(seed=seed)[0].copy()
    for _ in range(rows):
        action = choose(obs) if choose else env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, reward, terminated, truncated, after.copy()))
        obs = (env.reset()[0] if terminated or truncated else after).copy()
    return dict(zip(COLUMNS, map(np.array, zip(*steps, strict=True)), strict=True))


def saved(path, arrays):
    np.savez(path, **arrays)
    return path


def tiny(name, **settings):
    defaults = {"hidden_sizes": [16], "batch_size": 16} | {"TD3": {"bc_alpha": 2.5}}.get(name, {})
    return functools.partial(getattr(trainer, name), **defaults | settings)


def _offline(dataset, name, settings):
    defaults = {"env_name": None, "algorithm": tiny(name), "steps_per_epoch": 5}
    return defaults | {"dataset": dataset, "accelerate": False} | settings


def train_offline(folder, dataset, name="BC", **settings):
    """With no environment, unless one is given."""
    return train(folder, **_offline(dataset, name, settings))


def held_offline(folder, dataset, name="BC", **settings):
    """The run that `train_offline` would train, as a `trainer.Run`."""
    return held(folder, **_offline(dataset, name, settings))


def ring_of(path, spec=None, n_envs=1, stacked=(), folder=None):
    with reading(path), contextlib.ExitStack() as files:
        dataset = open_dataset(path, files)
        spec, steps = spec or dataset.spec(), -(-dataset.rows // n_envs)
        layouts = spec.observation_layout(), spec.action_layout()
        ring = Experience(*layouts, n_envs, steps, stacked, folder)
        ring.checksum, ring.spec = load(dataset, spec, ring, lambda action: action), spec
    return ring


def usable(ring, steps=1):
    """As one batch in the data's order, with a discount of ½."""
    indices = np.arange(ring.end).reshape(-1, ring.n_envs).T.ravel()
    return ring.batch(indices[~ring.column("skipped", indices)], 0.5, steps)
