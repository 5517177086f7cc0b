"""What `--trajectory_dump_dir` writes, as Minari itself loads it."""

import functools
import itertools
import json
import shutil
import signal
import time
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from offline.making import ring_of, train_offline, usable

import trainer
from support import envs, runs
from support.runs import contents, metrics, small
from trainer.envs.spaces import leaves_of
from trainer.experience.datasets import episodes as episodes_module
from trainer.experience.ring import Experience

IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
NESTED = spaces.Dict(
    [
        ("z", spaces.Tuple([spaces.Discrete(4, start=-2), IMAGE])),
        ("a", spaces.Box(0, 9, (2,), float)),
    ]
)
MIXED = spaces.Dict([("turn", spaces.Box(-2, 5, (2,))), ("gear", spaces.Discrete(3, start=1))])


def train(folder, **settings):
    defaults = {"trajectory_dump_dir": Path(folder, "dump"), "accelerate": False, "eval_every": 0}
    defaults |= {"algorithm": small("A2C"), "steps_per_epoch": 32, "checkpoint_every": 1}
    return runs.train(Path(folder, "run"), **defaults | settings)


def loaded(folder):
    return minari.MinariDataset(Path(folder, "dump/data"))


def plain(folder):
    dataset = loaded(folder)
    names = ("observations", "actions", "rewards", "terminations", "truncations")
    episodes = [[getattr(episode, name).tolist() for name in names] for episode in dataset]
    assert dataset.total_steps == sum(len(episode[2]) for episode in episodes)
    return episodes


class Witness(gym.Wrapper):
    def __init__(self, env, finished):
        super().__init__(env)
        self.finished = finished

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.seen, self.steps = [obs], []
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.seen.append(obs)
        self.steps.append((action, reward, terminated, truncated and not terminated))
        if terminated or truncated:
            self.finished.append((self.seen, *zip(*self.steps, strict=True)))
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize(
    ("observations", "actions", "masks", "wrappers", "name"),
    [
        (NESTED, MIXED, None, [], "A2C"),
        (envs.UNIT, spaces.Box(-3, 7, (2,), np.float64), None, [], "SAC"),
        (IMAGE, spaces.Discrete(4, start=5), "info", [trainer.FrameStack], "DQN"),
        (spaces.MultiBinary(3), spaces.MultiDiscrete([2, 3]), "method", [], "A2C"),
    ],
)
def test_minari_and_we_read_what_the_environment_saw(
    observations, actions, masks, wrappers, name, tmp_path
):
    witnessed = []
    settings = {
        "env_class": functools.partial(envs.Spaces, observations, actions, masks),
        "wrappers": [*wrappers, lambda env: Witness(env, witnessed)],
        "normalize_observations": True,
        "normalize_rewards": True,
    }
    train(tmp_path, algorithm=small(name), n_epochs=2, **settings)
    dataset, ring = loaded(tmp_path), ring_of(tmp_path / "dump")
    assert dataset.total_episodes == len(witnessed) > 5
    assert dataset.action_space == actions and ring.spec.stacked == bool(wrappers)
    batch, first = usable(ring), 0
    for episode, (seen, taken, rewards, *flags) in zip(dataset, witnessed, strict=True):
        rows = slice(first, first := first + len(taken))
        for leaf in leaves_of(dataset.observation_space, "observation"):
            expected, found = np.array([*map(leaf.pick, seen)]), leaf.pick(episode.observations)
            assert np.array_equal(found, expected) and found.dtype == leaf.dtype
            assert np.array_equal(batch.obs[leaf.name][rows], expected[:-1])
            assert np.array_equal(batch.next_obs[leaf.name][rows], expected[1:])
        ours = ring.spec.unpack_leaves(batch.action[rows])
        for leaf, read in zip(ring.spec.actions, ours, strict=True):
            assert np.array_equal(leaf.pick(episode.actions), [*map(leaf.pick, taken)])
            assert np.array_equal(leaf.pick(episode.actions), read)
        assert np.array_equal(episode.rewards, rewards)
        assert np.array_equal([episode.terminations, episode.truncations], flags)
        assert np.array_equal(batch.discount[rows] == 0, flags[0])
        if masks:
            assert np.array_equal(episode.infos["action_mask"][:-1], batch.obs["action_mask"][rows])
    assert not masks or not batch.obs["action_mask"].all()

    learner = "BC" if actions is MIXED else "IQL"
    train_offline(tmp_path / "alone", tmp_path / "dump", learner, n_epochs=1)
    policy = trainer.load_policy(tmp_path / "alone")
    envs.assert_in_space(policy.act(witnessed[0][0][0]), actions)


@pytest.fixture
def whole(tmp_path):
    train(tmp_path / "whole")
    return plain(tmp_path / "whole")


def test_recording_does_not_change_training(whole, tmp_path):
    train(tmp_path, trajectory_dump_dir=None)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "whole/run")


def test_stopping_and_extending_neither_repeats_nor_loses(whole, tmp_path, monkeypatch):
    train(tmp_path, n_epochs=1)
    assert 0 < len(plain(tmp_path)) < len(whole)
    add = Experience.add

    def disturbed(self, *args):
        add(self, *args)
        if self.time in (21, 22, 37):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Experience, "add", disturbed)
    for _ in range(3):
        with pytest.raises(SystemExit):
            train(tmp_path)
    train(tmp_path)
    assert plain(tmp_path) == whole


def test_a_kill_between_any_two_changes_on_disk_loses_nothing(whole, tmp_path, monkeypatch):
    """A copy of the folders at a moment is what `kill -9` would leave."""
    moments = (tmp_path / str(number) for number in itertools.count())

    def copying(change):
        def copy_first(*args):
            shutil.copytree(tmp_path / "live", next(moments))
            return change(*args)

        return copy_first

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying(Path.rename))
        patch.setattr(Path, "replace", copying(Path.replace))
        train(tmp_path / "live", n_epochs=2)
    left = sorted(tmp_path.glob("[0-9]*"))
    assert len(left) > 12
    for folder in left:
        if (folder / "dump/data/main_data.hdf5").exists():
            assert (so_far := plain(folder)) == whole[: len(so_far)]
        train(folder, n_epochs=2)
        assert plain(folder) == plain(tmp_path / "live")


def test_a_real_kill(tmp_path):
    flags = ["--config=train_rl.env_class='support.envs:Walk'", "--vec_env_class=DummyVecEnv"]
    flags += ["--config=train_rl.checkpoint_every=1", "--config=train_rl.steps_per_epoch=80"]
    flags += ["--config=train_rl.algorithm=@A2C", "--config=train_rl.accelerate=False"]
    process = runs.start(*flags, "--output_dir=run", "--trajectory_dump_dir=dump", cwd=tmp_path)
    while len(list(tmp_path.glob("dump/data/episodes-*"))) < 2:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.kill()
    process.communicate()
    same = {"algorithm": trainer.A2C, "n_envs": 8, "steps_per_epoch": 80}
    same["n_epochs"] = len(metrics(tmp_path / "run")) + 2
    train(tmp_path, **same), train(tmp_path / "whole", **same)
    assert plain(tmp_path) == plain(tmp_path / "whole")


def test_falling_back_to_an_older_checkpoint_takes_the_dataset_back(whole, tmp_path):
    train(tmp_path, n_epochs=2)
    (tmp_path / "run/checkpoints/epoch-000002/recording.safetensors").write_bytes(b"")
    train(tmp_path)
    assert plain(tmp_path) == whole


def test_a_copy_of_a_run_never_touches_the_originals_dataset(whole, tmp_path):
    train(tmp_path, n_epochs=1)
    shutil.copytree(tmp_path / "run", tmp_path / "copy/run")
    for epochs in (1, 3):  # The original has stood still, and then gone on.
        train(tmp_path, n_epochs=epochs)
        before = contents(tmp_path)
        with pytest.raises(trainer.ConfigError, match="is a copy of that run"):
            train(tmp_path / "copy", trajectory_dump_dir=tmp_path / "dump", n_epochs=2)
        assert contents(tmp_path) == before

    shutil.rmtree(tmp_path / "run")
    with pytest.raises(trainer.ConfigError, match="knows only"):
        train(tmp_path / "copy", trajectory_dump_dir=tmp_path / "dump", n_epochs=2)
    train(tmp_path / "copy")
    assert plain(tmp_path) == whole and plain(tmp_path / "copy")[-1] == whole[-1]


def test_a_run_that_has_moved_goes_on_recording(whole, tmp_path):
    train(tmp_path / "old", trajectory_dump_dir=tmp_path / "dump", n_epochs=1)
    (tmp_path / "old/run").rename(tmp_path / "run")
    train(tmp_path)
    assert plain(tmp_path) == whole


def test_an_abandoned_episode_ends_as_truncated(whole, tmp_path):
    train(tmp_path, n_epochs=1)
    done = len(plain(tmp_path))
    train(tmp_path, restore_envs=False)
    episodes = plain(tmp_path)
    assert sum(len(episode[2]) for episode in episodes[: done + 2]) == 32
    for seen, *_, truncations in episodes[done : done + 2]:
        assert truncations[-1] and any(other[0][: len(seen)] == seen for other in whole)


def test_recording_may_begin_late_or_move(whole, tmp_path, caplog):
    train(tmp_path, n_epochs=1, trajectory_dump_dir=None)
    train(tmp_path, n_epochs=2, trajectory_dump_dir=tmp_path / "first/dump")
    train(tmp_path)
    assert "does not hold this run's earlier episodes" in caplog.text
    both = plain(tmp_path / "first") + plain(tmp_path)
    assert len(both) == 2 and all(episode in whole for episode in both)


def test_steps_that_only_reset_are_left_out(tmp_path):
    def next_step_resets(num_envs):
        return gym.make_vec("CartPole-v1", num_envs, "sync")

    train(tmp_path, env_class=next_step_resets, n_epochs=6)
    env = gym.make("CartPole-v1").unwrapped
    episodes = plain(tmp_path)
    assert len(episodes) > 3
    for seen, actions, *_ in episodes:
        env.reset()
        assert np.abs(seen[0]).max() <= 0.05
        for before, action, after in zip(seen, actions, seen[1:], strict=False):
            env.state = np.array(before)
            np.testing.assert_allclose(env.step(action)[0], after, atol=1e-5)


def test_a_very_long_episode_is_split(whole, tmp_path, monkeypatch):
    monkeypatch.setattr(episodes_module, "MAX_EPISODE_BYTES", 4 * 12)
    train(tmp_path)
    pieces, longest = plain(tmp_path), max(whole, key=lambda episode: len(episode[2]))
    assert max(len(piece[2]) for piece in pieces) == 4
    assert longest[0][4:9] in [piece[0] for piece in pieces]


def test_other_data_is_never_overwritten(whole, tmp_path):
    for name in ("notes/notes.txt", "theirs/data/metadata.json", "file"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"total_episodes": 0}')
    shutil.rmtree(tmp_path / "whole/run")  # A new run in the same place is another run.
    before = contents(tmp_path)
    for name in ("notes", "theirs", "file", "file/inside", "whole/dump", "whole/dump/data"):
        with pytest.raises(trainer.ConfigError, match="--trajectory_dump_dir: .*(holds|is a file)"):
            train(tmp_path / "whole", trajectory_dump_dir=tmp_path / name)
    assert contents(tmp_path) == before


def test_what_was_added_through_minari_is_kept(tmp_path):
    train(tmp_path, n_epochs=1)
    loaded(tmp_path).storage.update_metadata({"code_permalink": "here"})
    train(tmp_path, n_epochs=2)
    dataset = loaded(tmp_path)
    assert dataset.storage.metadata["code_permalink"] == "here"
    copy = {k: v for k, v in vars(dataset[0]).items() if k not in ("id", "infos")}
    dataset.update_dataset_from_buffer([EpisodeBuffer(**copy)])
    before = plain(tmp_path)
    with pytest.raises(trainer.ConfigError, match="something else has added"):
        train(tmp_path)
    assert plain(tmp_path) == before and before[-1] == before[0]


def test_two_recordings_cannot_share_a_folder(tmp_path):
    def start_another(run):
        train(tmp_path / "other", trajectory_dump_dir=tmp_path / "dump")

    with pytest.raises(trainer.ConfigError, match="another process is recording"):
        train(tmp_path, callbacks=[start_another])


def test_a_later_format_is_refused(whole, tmp_path):
    path = tmp_path / "whole/dump/data/metadata.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(trainer.ConfigError, match="Upgrade"):
        ring_of(tmp_path / "whole/dump")


def test_evaluate_records_the_episodes_that_it_scores(cli, tmp_path):
    limit = {"max_episode_steps": 30}
    train(tmp_path, env_name="CartPole-v1", env_kwargs=limit)
    evaluate = ("evaluate", "--output_dir=run", "--episodes=5", "--eval_batch_size=3")
    before, unrecorded = contents(tmp_path / "dump"), cli(*evaluate)[1]
    status, out, _ = cli(*evaluate, "--trajectory_dump_dir=minari/mine/pole-v3")
    assert status == 0 and unrecorded.endswith(out) and contents(tmp_path / "dump") == before
    dataset = minari.load_dataset("mine/pole-v3")
    assert [episode.rewards.sum() for episode in dataset] == json.loads(out)["returns"]
    assert list(minari.list_local_datasets()) == ["mine/pole-v3"]
    assert dataset.recover_environment().spec.max_episode_steps == 30
    status, _, err = cli(*evaluate, "--trajectory_dump_dir=minari/mine/pole-v3")
    assert status == 2 and "holds a dataset" in err
