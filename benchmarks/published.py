"""The configs of the score table, and the scores that others have published for them.

Zoo: `benchmark.md` of DLR-RM/rl-baselines3-zoo at 22e3ff2. Each is one training run, and its
spread is over episodes. They are for LunarLander-v2 and MuJoCo v3.
CleanRL: the docs of vwxyzjn/cleanrl at fe8d8a03. The spread is over three seeds, on MuJoCo v4.
"""

from typing import NamedTuple


class Score(NamedTuple):
    mean: float
    spread: float
    steps: int
    source: str


_K, _M = 1000, 1_000_000
_SAC_PENDULUM = Score(-157.0, 88.7, 20 * _K, "Zoo's SAC")

# The longest to train come first. None: neither source has the algorithm on this task.
PUBLISHED: dict[str, Score | None] = {
    "sac_halfcheetah": Score(9535, 100, _M, "Zoo"),
    "td3_halfcheetah": Score(9583, 126, _M, "CleanRL"),
    "td3_lunarlander": Score(207.5, 67.6, 300 * _K, "Zoo"),
    "sac_lunarlander": Score(260.4, 65.5, 500 * _K, "Zoo"),
    "dqn_lunarlander": Score(154.4, 79.2, 100 * _K, "Zoo"),
    "ppo_walker2d": Score(2288, 572, _M, "CleanRL"),
    "ppo_hopper": Score(2383, 272, _M, "CleanRL"),
    "ppo_halfcheetah": Score(1443, 46, _M, "CleanRL"),
    "ppo_lunarlander": Score(242.1, 31.8, _M, "Zoo"),
    "redq_pendulum": _SAC_PENDULUM,
    "droq_pendulum": _SAC_PENDULUM,
    "sac_pendulum_recurrent": None,
    "crossq_pendulum": _SAC_PENDULUM,
    "td7_pendulum": _SAC_PENDULUM,
    "tqc_pendulum": Score(-151.3, 87.9, 20 * _K, "Zoo"),
    "sac_pendulum": Score(-157.0, 88.7, 20 * _K, "Zoo"),
    "td3_pendulum": Score(-151.9, 90.2, 20 * _K, "Zoo"),
    "ddpg_pendulum": Score(-152.1, 94.3, 20 * _K, "Zoo"),
    "ppo_pendulum": Score(-172.2, 104.2, 100 * _K, "Zoo"),
    "ppo_acrobot": Score(-73.5, 18.2, _M, "Zoo"),
    "ppo_cartpole_recurrent": Score(500, 0, 100 * _K, "Zoo"),
    "rainbow_cartpole": Score(500, 0, 50 * _K, "Zoo's QR-DQN"),
    "dqn_cartpole": Score(500, 0, 50 * _K, "Zoo"),
    "a2c_cartpole": Score(500, 0, 500 * _K, "Zoo"),
    "ppo_cartpole": Score(500, 0, 100 * _K, "Zoo"),
    "pqn_cartpole": Score(495.1, 6.9, 500 * _K, "CleanRL"),
    "lagrangian_ppo_offers": None,
    "awr_cartpole": None,
    "reinforce_cartpole": None,
    "ppo_minigrid_doorkey": Score(0.964, 0, 100 * _K, "Zoo"),
    "ppo_taxi": None,
    "her_bitflip": None,
}

# A million steps of these take hours, so the table stops them early.
CUT_SHORT = {"sac_halfcheetah": 100 * _K, "td3_halfcheetah": 100 * _K}
