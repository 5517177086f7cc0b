"""Environments that were not written for the compiler play the same episodes, bit for bit."""

import inspect
import re

import gin
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import trainer
from support.compiled import factory_of, module_from, play_both
from support.envs import Walk
from support.runs import ROOT
from support.user_envs import control, edited, games, operations
from trainer.envs.native.backend import is_simulator
from trainer.envs.native.classic import TASKS


def environments_in(*modules):
    classes = (x for module in modules for _, x in inspect.getmembers(module, inspect.isclass))
    return {x.__name__: x for x in classes if issubclass(x, gym.Env)}


USERS, EDITED = environments_in(control, games, operations), environments_in(edited)


def assert_compiles(factory, **options):
    envs = play_both(factory, **{"steps": 160, "n_envs": 2} | options)
    assert envs.program.module.subject == "step and reset"
    assert envs.schedule.checked_ends > 0


@pytest.mark.parametrize("name", [*TASKS, "FrozenLake-v1", "trainer/NoisyTVMaze-v0"])
def test_a_registered_task(name):
    assert_compiles(factory_of(name, {"max_episode_steps": 70}))


def test_a_simulator_goes_to_its_own_vector_environment():
    names = "Hopper-v5", "Blackjack-v1", "CartPole-v1", "FrozenLake-v1", "trainer/Maze-v0"
    assert [is_simulator(factory_of(name)) for name in names] == [True, True, False, False, False]


def test_bit_flip(unoptimized):
    assert_compiles(factory_of(trainer.BitFlip))


def test_the_corridor_of_the_docs(tmp_path, unoptimized):
    page = (ROOT / "docs/environments.md").read_text("utf-8")
    source = re.search(r"# corridor.py\n(.*?)```", page, re.DOTALL)[1]
    module = module_from(tmp_path, source)
    try:
        assert_compiles(factory_of(module.Corridor, {"length": 3}))
    finally:  # or `@Corridor` is ambiguous in the tests of the docs
        gin.config._REGISTRY.pop(f"{module.__name__}.Corridor")


@pytest.mark.parametrize("name", USERS)
def test_a_users_environment(name, unoptimized):
    assert len(USERS) == 20 and len(EDITED) == 3
    limit = wrappers.TimeLimit, {"max_episode_steps": 60}
    assert_compiles(factory_of(EDITED.get(name, USERS[name]), wrappers=[limit]))


@pytest.mark.parametrize(
    ("name", "line", "advice"),
    [
        ("HigherOrLower", "time.time() - self.started", "Count steps instead"),
        ("Minesweeper", "self.reveal(r + dr, c + dc)", "a while loop over a list"),
        ("Pricing", "np.random.poisson(60 / price)", "Draw from self.np_random"),
    ],
)
def test_the_edits_are_those_that_the_messages_ask_for(name, line, advice):
    with pytest.raises(trainer.ConfigError) as raised:
        trainer.NativeVecEnv(factory_of(USERS[name]), 1).reset(0)
    (obstacle,) = raised.value.obstacles
    assert line in obstacle.location.text and advice in obstacle.advice


class Penalised(gym.Wrapper):
    """A user's own wrapper, with state, which reads the environment's."""

    def reset(self, **kwargs):
        self.last = 0
        return super().reset(**kwargs)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        cost, self.last = np.abs(action - self.last).sum(), action.copy()
        return obs, reward - cost, terminated, truncated, info | {"cost": cost * self.unwrapped.t}


STACKS = {
    "actions and rewards": [
        (wrappers.RescaleAction, {"min_action": np.float32(-1), "max_action": np.float32(1)}),
        wrappers.ClipAction,
        Penalised,
        (wrappers.TransformReward, {"func": lambda reward: 0.5 * reward}),
        (wrappers.ClipReward, {"min_reward": -2.0, "max_reward": 2.0}),
        (wrappers.TimeLimit, {"max_episode_steps": 9}),
    ],
    "observations": [
        Penalised,
        (wrappers.TransformObservation, {"func": np.tanh, "observation_space": None}),
        (wrappers.TimeLimit, {"max_episode_steps": 9}),
        wrappers.TimeAwareObservation,
        (wrappers.FrameStackObservation, {"stack_size": 2}),
        wrappers.FlattenObservation,
        (trainer.HideEntries, {"indices": [1]}),
        trainer.FrameStack,
    ],
    "statistics": [Penalised, wrappers.NormalizeObservation, wrappers.NormalizeReward],
}


@pytest.mark.parametrize("stack", STACKS)
def test_wrappers(stack, unoptimized):
    factory = factory_of(Walk, {"discrete": False}, STACKS[stack])
    assert_compiles(factory, steps=40, info_keys=["cost"])


class Nested(gym.Env):
    """Shows its action, which has every kind of space, and masks it through `info`."""

    action_space = spaces.Dict(
        move=spaces.Discrete(3, start=-1),
        more=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
        push=spaces.Box(-2, 2, (2, 2), np.float64),
    )
    observation_space = spaces.Dict(last=action_space, image=spaces.Box(0, 255, (2, 2), np.uint8))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        action = {"move": 0, "more": ([0, 0], np.zeros(2, np.int8)), "push": np.zeros((2, 2))}
        return self.observe(action), self.info()

    def step(self, action):
        return self.observe(action), action["move"], self.np_random.random() < 0.2, 0, self.info()

    def observe(self, action):
        return {"last": action, "image": self.np_random.integers(256, size=(2, 2), dtype=np.uint8)}

    def info(self):
        mask = np.ones(12, bool)
        mask[self.np_random.integers(12)] = False
        return {"action_mask": mask, "name": "text", "parts": {"first": mask[0]}}


def test_nested_spaces(unoptimized):
    assert_compiles(factory_of(Nested), steps=40, info_keys=["parts/first"])
