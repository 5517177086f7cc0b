"""A bonus inside a run: what it reaches, resuming, freezing, and bad input."""

import functools
import re
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import trainer
from support.envs import Spaces, Walk
from support.runs import ROOT, metrics, small, train
from trainer.experience.ring import Experience
from trainer.storage.checkpoints import find_checkpoint

TINY = {"hidden_sizes": [8], "embedding_size": 4, "batch_size": 16, "scale": 0.5}
EPISODIC = {"k": 1, "gap": 2, "memory_size": 3, "similarity_threshold": 1.0, "warmup_steps": 0}
EPISODIC |= {"train_every": 40, "gradient_steps": 2, "history_size": 100}
KINDS = ["EpisodicCuriosity", "ICM", "RND"]


def bonus(name="EpisodicCuriosity", **settings):
    defaults = TINY | (EPISODIC if name == "EpisodicCuriosity" else {})
    return functools.partial(getattr(trainer, name), **defaults | settings)


def without(prefix, folder):
    return [{k: v for k, v in row.items() if not k.startswith(prefix)} for row in metrics(folder)]


def weights(folder):
    modules = find_checkpoint(folder, "last", ()).read("curiosity")["state"]["modules"]
    return {name: x.tolist() for name, x in modules.items() if not name.startswith("optimizer")}


@pytest.fixture
def signalled(monkeypatch):
    """Trains with a SIGTERM after each of some vector steps."""
    add = Experience.add

    def run(folder, times, **settings):
        def disturbed(self, action, step):
            add(self, action, step)
            if self.time in times:
                signal.raise_signal(signal.SIGTERM)

        monkeypatch.setattr(Experience, "add", disturbed)
        for _ in times:
            with pytest.raises(SystemExit):
                train(folder, **settings)
        train(folder, **settings)

    return run


class Watched(trainer.Curiosity):
    """Pays 1 a step, and keeps what it was shown in `seen`."""

    def bonus(self, steps):
        self.seen.append(steps)
        return np.ones(len(steps.last))


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(Watched, "seen", [], raising=False)
    return Watched.seen


def test_the_agent_gets_the_bonus_after_the_warm_up_and_not_on_last_steps(tmp_path, seen):
    rewards = []

    class Spy(trainer.A2C):
        def learn(self, experience, clock):
            rewards.extend(experience.latest(self.n_steps).reward[:, 0])

    settings = {"env_name": "trainer/Maze-v0", "env_kwargs": {"max_episode_steps": 4}}
    curiosity = functools.partial(Watched, scale=0.25, warmup_steps=10)
    train(tmp_path, algorithm=Spy, curiosity=curiosity, total_steps=30, **settings)
    assert rewards == [0] * 5 + [0.25, 0.25, 0] + [0.25, 0.25, 0.25, 0] + [0.25] * 3
    assert np.concatenate([s.first[::2] for s in seen]).nonzero()[0].tolist() == [0, 4, 8, 12]
    (row,) = metrics(tmp_path)
    assert row["train/episode_return"] == row["eval/episode_return"] == 0
    assert row["curiosity/bonus"] == pytest.approx(8 * 0.25 / 15)


def test_only_the_bonus_sets_a_run_apart(tmp_path):
    train(tmp_path / "plain")
    train(tmp_path / "unpaid", curiosity=bonus(scale=0))
    train(tmp_path / "paid", curiosity=bonus())
    train(tmp_path / "unevaluated", curiosity=bonus(), eval_every=0)
    assert without("curiosity/", tmp_path / "unpaid") == metrics(tmp_path / "plain")
    assert without("curiosity/", tmp_path / "paid") != metrics(tmp_path / "plain")
    assert without("eval/", tmp_path / "paid") == metrics(tmp_path / "unevaluated")
    tags = {tag for row in metrics(tmp_path / "paid") for tag in row if "curiosity" in tag}
    assert tags == {f"curiosity/{name}" for name in ("bonus", "memory_size", "accuracy", "loss")}


@pytest.mark.parametrize(
    ("curiosity", "algorithm", "discrete"),
    [
        (bonus(scale=trainer.linear(1.0)), small("PPO", recurrent=True), True),
        (bonus(comparator="mlp", learning_rate=trainer.linear(1e-2)), small("AWR"), True),
        (bonus("ICM"), small("A2C"), False),
        (bonus("RND"), small("REINFORCE"), True),
    ],
)
def test_it_resumes_exactly_on_the_fast_path(
    curiosity, algorithm, discrete, signalled, tmp_path, caplog
):
    settings = {"curiosity": curiosity, "algorithm": algorithm, "eval_every": 0, "n_epochs": 4}
    settings |= {"env_kwargs": {"discrete": discrete}}
    settings |= {"normalize_observations": True, "normalize_rewards": True}
    train(tmp_path / "whole", **settings)
    signalled(tmp_path / "parts", (39, 80), **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["curiosity/bonus"] and "eager" not in caplog.text


def test_an_episode_that_resuming_cuts_short_is_over_for_the_bonus(signalled, seen, tmp_path):
    settings = {"env_name": "trainer/Maze-v0", "eval_every": 0, "n_epochs": 1}
    signalled(tmp_path, (16, 20), curiosity=Watched, restore_envs=False, **settings)
    assert np.concatenate([s.first[::2] for s in seen]).nonzero()[0].tolist() == [0, 16, 20]


def resetting_on_the_next_step(num_envs):
    return gym.vector.SyncVectorEnv([Walk] * num_envs)


def test_a_step_spent_on_a_reset_is_marked(seen, tmp_path):
    train(tmp_path, env_class=resetting_on_the_next_step, curiosity=Watched, eval_every=0)
    first, last, skipped = (np.concatenate([s[i] for s in seen]) for i in (3, 4, 5))
    assert skipped.any() and last[skipped].all() and first[2:][skipped[:-2]].all()


@pytest.mark.parametrize("name", KINDS)
def test_it_takes_pixels_and_nested_spaces(name, tmp_path):
    observations = {"eye": spaces.Box(0, 255, (36, 36, 3), np.uint8), "at": spaces.Discrete(4)}
    actions = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])
    settings = {"observation_space": spaces.Dict(observations), "action_space": actions}
    settings = {"env_class": Spaces, "env_kwargs": settings, "eval_every": 0, "n_epochs": 2}
    curiosity = bonus(name, encoder=functools.partial(trainer.NatureCNN, features_dim=8))
    algorithm = small("A2C", actor_keys=["at"], critic_keys=["at"])
    train(tmp_path, curiosity=curiosity, algorithm=algorithm, accelerate=False, **settings)
    assert metrics(tmp_path)[-1]["curiosity/bonus"] != 0
    assert any(np.ndim(x) == 4 for x in weights(tmp_path).values())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(folder, curiosity=bonus(), eval_every=0, normalize_observations=True)
    return folder


def test_a_loaded_network_pays_at_once_stays_frozen_and_outlives_its_source(trained, tmp_path):
    source = shutil.copytree(trained, tmp_path / "source")
    settings = {"curiosity": bonus(load_from=source, warmup_steps=10_000), "eval_every": 0}
    settings |= {"seed": 1, "normalize_observations": True}
    train(tmp_path / "whole", **settings, n_epochs=2)
    train(tmp_path / "parts", **settings, n_epochs=1)
    shutil.rmtree(source)
    train(tmp_path / "parts", **settings, n_epochs=2)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert weights(tmp_path / "parts") == weights(trained)
    assert metrics(tmp_path / "parts")[0]["curiosity/bonus"] != 0


def test_init_from_takes_the_bonuss_weights_too(trained, tmp_path):
    settings = {"init_from": trained, "eval_every": 0, "normalize_observations": True}
    train(tmp_path, curiosity=bonus(train_every=10_000), seed=1, n_epochs=1, **settings)
    assert weights(tmp_path)["embedding.1.weight"] == weights(trained)["embedding.1.weight"]


@pytest.mark.parametrize(
    ("name", "options", "settings", "message"),
    [
        ("RND", {}, {}, "kind is RND, not EpisodicCuriosity"),
        (KINDS[0], {"activation": "tanh"}, {}, "activation is tanh, not relu"),
        (KINDS[0], {}, {"normalize_observations": False}, "normalisation is False"),
        (KINDS[0], {}, {"env_name": "CartPole-v1"}, "observations are"),
        (KINDS[0], {"load_from": "nowhere"}, {}, "nowhere holds no checkpoint"),
        (KINDS[0], {"load_from": ROOT / "tests/stored_runs/format_1/ppo"}, {}, "had no curiosity"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(
    name, options, settings, message, trained, tmp_path
):
    curiosity = bonus(name, **{"load_from": trained} | options)
    with pytest.raises(trainer.ConfigError, match=f"load_from.*{message}"):
        train(tmp_path, curiosity=curiosity, **{"normalize_observations": True} | settings)


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("train_rl.algorithm = @DQN", "DQN cannot take a curiosity bonus"),
        ("train_rl.algorithm = @ICM", "Write train_rl.curiosity = @ICM"),
        ("train_rl.curiosity = @PPO", "must be @EpisodicCuriosity, @ICM, @RND or a subclass"),
        ("train_rl.env_kwargs = {'max_episode_steps': 26}", "episodes too short.*27 steps.*26"),
        ("EpisodicCuriosity.history_size = 50", "history_size of at least 54"),
        ("EpisodicCuriosity.keys = ['eye']", "has no 'eye'"),
        ("EpisodicCuriosity.gamma = 0.9", "has no 'gamma'"),
    ],
)
def test_bad_input_is_refused_before_training(binding, message, cli):
    flags = "--config_file=ppo_curiosity_maze.gin", "--n_envs=2", "--vec_env_class=DummyVecEnv"
    status, _, err = cli(*flags, f"--config={binding}", "--output_dir=out")
    assert status == 2 and re.search(message, err) and not Path("out").exists()


def test_episodes_that_turn_out_too_short_end_the_run(tmp_path):
    with pytest.raises(trainer.ConfigError, match=r"episodes too short.*had 3\."):
        train(tmp_path, env_kwargs={"limit": 3}, curiosity=bonus(), n_epochs=9, eval_every=0)


def test_episodes_that_become_too_short_get_one_warning(tmp_path, caplog):
    class Mastered(Walk):
        episodes = 0

        def reset(self, **kwargs):
            self.episodes += 1
            self.limit = 13 if self.episodes < 4 else 2
            return super().reset(**kwargs)

    train(tmp_path, env_class=Mastered, curiosity=bonus(), n_epochs=6, eval_every=0)
    assert caplog.text.count("too short to hold a negative pair") == 1


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.ones((32, 1)), trainer.ConfigError, r"shape \(32,\), not \(32, 1\)"),
        (np.full(32, np.nan), trainer.RunError, "NaN"),
    ],
)
def test_a_users_bonus_that_is_unusable_is_named(value, error, message, tmp_path):
    class Mine(trainer.Curiosity):
        def bonus(self, steps):
            return value

    with pytest.raises(error, match=f"Mine.*{message}"):
        train(tmp_path, curiosity=Mine, eval_every=0)


def test_a_bonus_is_loaded_whatever_optimiser_trained_it(tmp_path):
    chosen = {"optimizer_class": "torch.optim:AdamW", "optimizer_kwargs": {"weight_decay": 0.5}}
    short = {"n_epochs": 1, "accelerate": False}
    train(tmp_path / "first", curiosity=bonus("RND", **chosen), **short)
    train(tmp_path / "second", curiosity=bonus("RND", load_from=tmp_path / "first"), **short)
    assert weights(tmp_path / "second") == weights(tmp_path / "first")
