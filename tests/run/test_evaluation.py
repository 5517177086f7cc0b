"""An evaluation resets once for each episode, and `evaluate` prints only its result."""

import json

import gymnasium as gym
import pytest

import trainer
from support.runs import held, metrics, start, train


class Days(gym.Env):
    """A back-test: each reset takes the next day, and day d is worth d. Odd ranks take longer."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    day = -1

    def __init__(self, rank=0, ends=True):
        self.hours, self.ends = 3 + 4 * (rank % 2), ends

    def reset(self, *, seed=None, options=None):
        self.day, self.hour = self.day + 1, 0
        return [0.0], {}

    def step(self, action):
        self.hour += 1
        is_over = self.ends and self.hour == self.hours
        return [1.0], float(self.day * (self.hour == 1)), is_over, False, {}


class KeptDays(Days):
    def state_dict(self):
        return self.day

    def load_state_dict(self, state):
        self.day = state


class EndsEarly(gym.Wrapper):
    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        return obs, reward, self.env.hour == 2, False, info


def many_days(num_envs, **kwargs):
    return gym.vector.SyncVectorEnv([Days] * num_envs)


TIME_LIMIT = ("gymnasium.wrappers:TimeLimit", {"max_episode_steps": 2})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"env_class": KeptDays},
        {"env_class": KeptDays, "wrappers": [gym.wrappers.NormalizeReward]},
        {"wrappers": [TIME_LIMIT]},
        {"wrappers": [EndsEarly]},
        {"env_kwargs": {"ends": False}, "eval_max_steps": 4},
        {"vec_env_class": "SubprocVecEnv"},
        {"env_class": many_days},
    ],
    ids=["days", "kept", "normalized", "limited", "ends_early", "endless", "workers", "vector"],
)
def test_a_back_test_sees_every_day_once(settings, tmp_path):
    fixed = {"env_class": Days, "n_eval_envs": 1, "eval_episodes": 5, "eval_every": 1}
    with held(tmp_path, **fixed | settings, n_epochs=2) as run:
        run.train()
        assert run.evaluate()["returns"] == [0, 1, 2, 3, 4]
    assert [row["eval/episode_return"] for row in metrics(tmp_path)] == [2, 7]


def test_a_quick_environment_waits_for_a_slow_one(tmp_path):
    settings = {"env_class": Days, "env_index_kwarg": "rank", "eval_episodes": 5, "eval_every": 1}
    with held(tmp_path, **settings, n_epochs=2) as run:
        run.train()
        assert run.evaluate()["returns"] == [0, 0, 1, 1, 2]
    assert [row["eval/episode_return"] for row in metrics(tmp_path)] == [4 / 5, (12 + 5) / 5]


@pytest.mark.parametrize("wrappers", [[], [EndsEarly]])
def test_a_resumed_back_test_goes_on_with_the_next_day(wrappers, tmp_path):
    settings = {"env_class": KeptDays, "n_eval_envs": 1, "eval_every": 2, "wrappers": wrappers}
    for _ in range(4):
        with held(tmp_path, **settings, n_epochs=4) as run:
            run.train_epoch()
    assert [row.get("eval/episode_return") for row in metrics(tmp_path)] == [None, 1, None, 4]


CHATTY = """
import atexit, ctypes, os
from support.envs import Walk

print("Python, on import")
atexit.register(print, "Python, at the exit")

class Chatty(Walk):
    def step(self, action):
        print("Python")
        os.write(1, b"the descriptor\\n")
        ctypes.CDLL(None).puts(b"C, buffered")
        return super().step(action)

os.system("echo a child process")
ctypes.CDLL(None).puts(b"C, on import")
"""


def test_evaluate_prints_only_its_json(tmp_path):
    train(tmp_path / "run", n_epochs=1, vec_env_class=trainer.DummyVecEnv)
    (tmp_path / "chatty.py").write_text(CHATTY)
    process = start(
        "evaluate",
        "--output_dir=run",
        "--vec_env_class=SubprocVecEnv",
        "--config=train_rl.env_class = 'chatty:Chatty'",
        cwd=tmp_path,
    )
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert len(json.loads(out)["returns"]) == 3
    assert all(text in err for text in ("the descriptor", "C, on import", "at the exit", "a child"))
