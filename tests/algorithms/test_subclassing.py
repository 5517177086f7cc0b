"""What a user's subclass of an algorithm inherits."""

import gymnasium as gym
import pytest

import trainer
from trainer.algorithms.core.algorithm import Setup
from trainer.envs.spec import EnvSpec


def test_a_plain_attribute_gives_an_inherited_setting_a_new_default():
    class Mine(trainer.PPO):
        gamma = 0.5
        hidden_sizes = [7]  # noqa: RUF012
        learning_rate = trainer.linear(0.25)
        own: int = 3
        widths: list[int] = [4, 5]  # noqa: RUF012

    setup = Setup(EnvSpec.of(gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)))
    mine = Mine(setup)
    assert (mine.gamma, mine.policy.body[0].out_features, mine.own) == (0.5, 7, 3)
    assert list(mine.widths) == [4, 5] and list(Mine(setup, widths=[6]).widths) == [6]
    assert mine.set_schedules(setup.clock) == {"learning_rate": 0.25}
    assert Mine(setup, gamma=0.7).gamma == 0.7 and trainer.PPO(setup).gamma == 0.99
    with pytest.raises(trainer.ConfigError, match="Mine.gamma must be a number"):
        Mine(setup, gamma=2)
