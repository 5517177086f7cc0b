"""Numbers from each step's `info`, on every backend. Ray's test is among the live scenarios."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import trainer
from support.envs import Costly
from trainer.envs.factory import EnvFactory
from trainer.envs.vector.adapter import VectorAdapter

KEYS = ["cost", "parts/late"]


class Many(gym.vector.SyncVectorEnv):
    def __init__(self, num_envs, mode, **kwargs):
        makers = [functools.partial(Costly, rank, **kwargs) for rank in range(num_envs)]
        super().__init__(makers, autoreset_mode=mode)

    def state_dict(self):
        return [env.t for env in self.envs], self._autoreset_envs

    def load_state_dict(self, state):
        times, self._autoreset_envs = state
        for env, time in zip(self.envs, times, strict=True):
            env.t = time


def grouped(backend, wrappers=(), **kwargs):
    return backend(EnvFactory.resolve(None, Costly, kwargs, wrappers, "rank"), 2)


def vectorised(mode, **kwargs):
    return VectorAdapter(EnvFactory.resolve(None, Many, {"mode": mode, **kwargs}), 2)


BACKENDS = {
    "dummy": functools.partial(grouped, trainer.DummyVecEnv),
    "threaded": functools.partial(grouped, trainer.ThreadedVecEnv),
    "subproc": functools.partial(grouped, functools.partial(trainer.SubprocVecEnv, n_workers=2)),
    **{mode.name: functools.partial(vectorised, mode) for mode in AutoresetMode},
}
every_backend = pytest.mark.parametrize("make", BACKENDS.values(), ids=BACKENDS)


def started(envs, keys=KEYS):
    envs.track_info(keys)
    envs.reset(0)
    return envs


def play(envs, count):
    return [copy.deepcopy(envs.step(np.zeros(envs.n_envs, int))) for _ in range(count)]


@every_backend
def test_each_step_has_its_own_numbers_and_each_episode_their_sums(make):
    with started(make()) as envs:
        steps = play(envs, 12)
    costs = [
        [step.info["cost"][env] for step in steps if env not in step.skipped] for env in (0, 1)
    ]
    assert costs[0][:6] == [0.5, 1, 1.5] * 2
    assert costs[1][:8] == [0.5, 1, 1.5, 2] * 2
    for step in steps:
        assert step.info["parts/late"].dtype == np.float32
        assert not step.info["cost"][list(step.skipped)].any()
    episodes = [episode for step in steps for episode in step.episodes]
    expected = [{"cost": 3, "parts/late": 1}, {"cost": 5, "parts/late": 2}]
    assert len(episodes) >= 5
    assert all(episode.info_totals == expected[episode.env] for episode in episodes)


@every_backend
def test_nothing_is_read_unless_asked_for(make):
    with make(bad="absent") as envs:
        envs.reset(0)
        steps = play(envs, 3)
    assert steps[0].info == steps[2].episodes[0].info_totals == {}


@every_backend
def test_sums_survive_a_resume_in_mid_episode(make):
    with started(make()) as envs:
        play(envs, 2)
        state = copy.deepcopy(envs.state_dict())
    with started(make()) as envs:
        assert envs.restore(state, replay=True)[1] == {}
        assert envs.running_episodes()[1].info_totals == {"cost": 1.5, "parts/late": 0}
        assert play(envs, 1)[0].episodes[0].info_totals == {"cost": 3, "parts/late": 1}
        envs.restore(state, replay=False)
        assert envs.running_episodes()[1].info_totals == {"cost": 0, "parts/late": 0}


@every_backend
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (
            "absent",
            trainer.ConfigError,
            r"Environment 1 \(\w+\) gave no 'cost'.*are 'parts/late'\.",
        ),
        ("nan", trainer.RunError, r"(?i)environment 1.*info\['cost'\] is nan"),
    ],
)
def test_a_bad_step_is_named(make, bad, error, message):
    with started(make(bad=bad)) as envs, pytest.raises(error, match=message):
        play(envs, 2)


@every_backend
def test_a_key_that_is_no_number_is_named(make):
    message = r"Environment 0 .* info\['parts'\] = .* one number. Its keys are 'cost', 'parts/late'"
    with started(make(), ["parts"]) as envs, pytest.raises(trainer.ConfigError, match=message):
        play(envs, 1)


class TwoLives(gym.Wrapper):
    """Ends an episode after the game's first step, and lets the game go on."""

    lost_a_life = False

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.lost_a_life = self.unwrapped.t == 1
        return obs, reward, terminated or self.lost_a_life, truncated, info

    def reset(self, **kwargs):
        return (np.zeros(1, "f"), {}) if self.lost_a_life else self.env.reset(**kwargs)


def test_sums_cover_the_whole_game_as_returns_do():
    with started(grouped(trainer.DummyVecEnv, [TwoLives])) as envs:
        first, _, last = play(envs, 3)
    assert list(first.ended) == [0, 1] and not first.episodes
    assert (last.episodes[0].length, last.episodes[0].info_totals["cost"]) == (3, 3)


def test_a_restarted_worker_gives_zero_and_starts_its_sums_again():
    backend = functools.partial(trainer.SubprocVecEnv, n_workers=2, max_restarts=1)
    with started(grouped(backend, bad="nan")) as envs:
        _, broken, after = play(envs, 3)
        assert list(broken.skipped) == [1] and broken.info["cost"].tolist() == [1, 0]
        assert after.info["cost"].tolist() == [1.5, 0.5]
        assert envs.running_episodes()[1].info_totals["cost"] == 0.5


def test_envpool_carries_its_info():
    pytest.importorskip("envpool")
    hopper = trainer.NativeVecEnv(EnvFactory.resolve("Hopper-v5"), 2)
    with started(hopper, ["elapsed_step"]) as envs:
        while not (step := envs.step(np.ones((2, 3), "f"))).episodes:
            pass
    episode = step.episodes[0]
    assert step.info["elapsed_step"][episode.env] == episode.length
    assert episode.info_totals["elapsed_step"] == sum(range(episode.length + 1))


def test_native_environments_without_a_true_info_refuse_keys():
    envs = trainer.NativeVecEnv(EnvFactory.resolve("CartPole-v1"), 1)
    envs.track_info(["cost"])
    envs.reset(0)
    with pytest.raises(trainer.ConfigError, match=r"CartPole-v1\) gave no number under 'cost'"):
        envs.step(np.zeros(1, int))
    pytest.importorskip("ale_py")
    pong = EnvFactory.resolve("ALE/Pong-v5", wrappers=[trainer.Atari])
    with pytest.raises(trainer.ConfigError, match="cannot track 'lives' in ALE/Pong-v5"):
        trainer.NativeVecEnv(pong, 1).track_info(["lives"])
