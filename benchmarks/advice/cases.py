"""The runs that are broken on purpose, and the shipped configs that must get no advice."""

from typing import NamedTuple

from trainer.config.statements import shipped_configs

_NATIVE = "train_rl.vec_env_class = @NativeVecEnv\n"
_CARTPOLE = """
train_rl.env_name = 'CartPole-v1'
train_rl.total_steps = 40960
train_rl.steps_per_epoch = 4096
PPO.n_steps = 128
PPO.batch_size = 128
"""
_SMALL_PPO = "PPO.n_steps = 128\nPPO.batch_size = 256\ntrain_rl.steps_per_epoch = 4096\n"


class Broken(NamedTuple):
    """A config, the advice that it should get, and the score that only the mended run reaches."""

    advice: str
    config: str
    target: float
    metric: str = "eval/episode_length"


def _in_other_units(**units: float) -> str:
    return f"{_CARTPOLE}train_rl.wrappers = [('benchmarks.advice.envs:OtherUnits', {units})]"


def _pendulum(advice: str, shipped: str, changes: str) -> Broken:
    return Broken(
        advice, f"include '{shipped}.gin'\n{_NATIVE}{changes}", -200, "eval/episode_return"
    )


BROKEN = {
    "observations_near_400": Broken("observations", _in_other_units(scale=20, offset=400), 400),
    "observations_near_0.001": Broken("observations", _in_other_units(scale=0.001), 400),
    "rewards_of_10000": Broken("rewards", _in_other_units(reward_scale=1e4), 400),
    "rewards_of_0.0001": Broken("rewards", _in_other_units(reward_scale=1e-4), 400),
    "zoo_updates_on_8_envs": _pendulum(
        "updates", "sac_pendulum", "train_rl.n_envs = 8\nSAC.gradient_steps = 1"
    ),
    "rare_rounds_of_updates": _pendulum(
        "updates", "sac_pendulum", "SAC.train_freq = 64\nSAC.gradient_steps = 1"
    ),
    "td3_at_a_high_rate": _pendulum("actions", "td3_pendulum", "TD3.learning_rate = 0.3"),
    "far_too_much_noise": _pendulum("actions", "ppo_pendulum", "PPO.log_std_init = 8"),
    "unfitted_range": Broken(
        "actions",
        f"{_SMALL_PPO}train_rl.env_class = 'benchmarks.advice.envs:Dial'\n"
        "train_rl.total_steps = 81920\nPPO.rescale_actions = False",
        -0.1,
        "eval/episode_return",
    ),
    "ppo_at_a_high_rate": Broken("entropy", f"{_CARTPOLE}{_NATIVE}PPO.learning_rate = 0.3", 400),
    "hardly_any_noise": _pendulum("entropy", "ppo_pendulum", "PPO.log_std_init = -9"),
    "untrained_critic": _pendulum("critic", "ppo_pendulum", "PPO.vf_coef = 0"),
    "hidden_cue": Broken(
        "critic",
        f"{_SMALL_PPO}train_rl.env_class = 'benchmarks.advice.envs:Recall'\n"
        "train_rl.total_steps = 20480\ntrain_rl.normalize_rewards = True",
        0.9,
        "eval/episode_return",
    ),
    "endless_episode": Broken(
        "no_episode",
        f"{_SMALL_PPO}train_rl.env_class = 'benchmarks.advice.envs:Ledge'\n"
        "train_rl.total_steps = 81920\ntrain_rl.eval_max_steps = 1000",
        900,
        "eval/episode_return",
    ),
    "goals_without_hindsight": Broken(
        "no_reward",
        "include 'her_bitflip.gin'\nBitFlip.n_bits = 20\nDQN.sampler = None",
        0.8,
        "eval/info/is_success",
    ),
    "maze_without_a_bonus": Broken(
        "no_reward",
        "include 'ppo_maze.gin'\ntrain_rl.total_steps = 884736",
        0.8,
        "eval/info/is_success",
    ),
}


def shipped() -> dict[str, str]:
    """The configs for classic control and LunarLander, by name."""
    configs = {}
    for task in ("cartpole", "acrobot", "pendulum", "lunarlander"):
        for path in sorted(shipped_configs().glob(f"*_{task}*.gin")):
            is_native = task != "lunarlander" and "recurrent" not in path.stem
            backend = _NATIVE if is_native else ""
            configs[path.stem] = f"include '{path.name}'\ntrain_rl.eval_every = 0\n{backend}"
    return configs
