"""What only observations show: a mask among them, and values that their space cannot hold."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import trainer
from support.onnx_models import session_of
from support.runs import held, metrics, small, train
from trainer.envs import completion
from trainer.envs.casts import first_loss
from trainer.envs.factory import EnvFactory
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.adapter import VectorAdapter


class Slots(gym.Env):
    """Fill four slots. The free ones are in the observation."""

    observation_space = Dict(observation=Box(0, 1, (1,)), action_mask=Box(0, 1, (4,), np.int8))
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.free, self.t, self.illegal = np.ones(4, np.int8), 0, 0
        return self.look(), {}

    def step(self, action):
        self.illegal += not self.free[action]
        self.free[action], self.t = 0, self.t + 1
        return self.look(), 0.0, self.t == 4, False, {"illegal": self.illegal}

    def look(self):
        return {"observation": np.zeros(1, "f"), "action_mask": self.free.copy()}


def many_slots(num_envs, mode):
    return gym.vector.SyncVectorEnv([Slots] * num_envs, autoreset_mode=mode)


def illegal_moves(folder):
    last = metrics(folder)[-1]
    return last["train/info/illegal"] + last["eval/info/illegal"]


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": small("DQN")},
        {"wrappers": [trainer.FrameStack]},
        *({"env_class": many_slots, "env_kwargs": {"mode": m}} for m in gym.vector.AutoresetMode),
    ],
)
def test_a_mask_in_the_observation_is_obeyed(settings, tmp_path):
    train(tmp_path, **{"env_class": Slots, "n_epochs": 1} | settings)
    assert illegal_moves(tmp_path) == 0


def test_a_loaded_and_an_exported_policy_read_the_mask_from_the_observation(tmp_path):
    train(tmp_path, env_class=Slots, algorithm=small("PPO", actor_keys=["observation"]), n_epochs=1)
    batch = {"observation": np.zeros((4, 1), "f"), "action_mask": np.eye(4, dtype=np.int8)}
    assert trainer.load_policy(tmp_path).act_batch(batch).tolist() == [0, 1, 2, 3]
    session = session_of(trainer.export(tmp_path, tmp_path / "policy.onnx"))
    (actions,) = session.run(None, {f"observation.{key}": x for key, x in batch.items()})
    assert actions.tolist() == [0, 1, 2, 3]


def test_a_run_that_was_trained_without_the_mask_goes_on_without(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(EnvSpec, "has_room_for_mask", False)
        train(tmp_path / "whole", env_class=Slots, n_epochs=2, eval_every=1)
        train(tmp_path / "parts", env_class=Slots, n_epochs=1, eval_every=1)
    train(tmp_path / "parts", env_class=Slots, n_epochs=2, eval_every=1)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert illegal_moves(tmp_path / "parts") > 0 and "trained without it" in caplog.text
    assert trainer.evaluate(tmp_path / "parts", env_class=Slots)["info"]["illegal"] > 0
    train(tmp_path / "new", env_class=Slots, n_epochs=1, init_from=tmp_path / "parts")
    assert illegal_moves(tmp_path / "new") == 0


def test_a_dataset_alone_shows_the_mask_in_its_observations(tmp_path):
    masks = np.eye(4, dtype=np.int8)[np.arange(64) % 4]
    arrays = {"observations/action_mask": masks, "observations/x": np.zeros((64, 1), "f")}
    arrays |= {"actions": masks.argmax(1), "rewards": np.zeros(64), "terminals": np.ones(64, bool)}
    np.savez(tmp_path / "data.npz", **arrays)
    algorithm = functools.partial(trainer.BC, actor_keys=["x"], hidden_sizes=[8], batch_size=8)
    settings = {"dataset": tmp_path / "data.npz", "algorithm": algorithm, "total_steps": 2}
    trainer.train_rl(tmp_path / "run", **settings)
    batch = {"action_mask": masks[:4], "x": np.zeros((4, 1), "f")}
    assert trainer.load_policy(tmp_path / "run").act_batch(batch).tolist() == [0, 1, 2, 3]


def test_a_mask_may_have_a_part_for_each_entry_and_must_fit(caplog):
    masks = Dict(a=Box(0, 1, (2,)), b=Box(0, 1, (3,)))
    spec = EnvSpec.of(Dict(action_mask=masks), MultiDiscrete([2, 3]))
    obs = {"observation.action_mask.a": np.eye(2)[:1], "observation.action_mask.b": np.eye(3)[2:]}
    assert spec.has_room_for_mask and spec.masks_in(obs).tolist() == [[1, 0, 0, 0, 1]]
    completion.warn_of_surprises(EnvSpec.of(Dict(action_mask=masks), Discrete(4)))
    assert "not used as a mask: that needs one flag for each option" in caplog.text


class Shows(gym.Env):
    """Gives these values in turn, whatever its space says."""

    action_space = Discrete(2)

    def __init__(self, space, values):
        self.observation_space, self.values = space, values

    def reset(self, *, seed=None, options=None):
        self.t = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        value = self.values[self.t % len(self.values)]
        return np.full(self.observation_space.shape, value), 0.0, False, self.t == 4, {}


class ManyShows(gym.vector.VectorWrapper):
    def __init__(self, num_envs, space, values):
        wide = Box(-np.inf, np.inf, space.shape, np.asarray(values).dtype)
        super().__init__(gym.vector.SyncVectorEnv([lambda: Shows(wide, values)] * num_envs))
        self.single_observation_space = space


BYTES = Box(0, 255, (4, 4, 1), np.uint8)


@pytest.mark.parametrize(
    ("backend", "env"), [(trainer.DummyVecEnv, Shows), (VectorAdapter, ManyShows)]
)
@pytest.mark.parametrize(
    ("space", "values", "held_in", "warning"),
    [
        (BYTES, [0.5, 0.25], Box(0, 1, (4, 4, 1)), None),
        (BYTES, [1.0, 0.25], Box(0, 1, (4, 4, 1)), None),
        (BYTES, [7.5, 9.0], Box(0, 255, (4, 4, 1)), None),
        (BYTES, [7.0, 9.0], BYTES, None),
        (BYTES, [0.0, 0.5], BYTES, "holds 0.5, which does not fit the uint8"),
        (Box(0, 9, (2,), np.int16), [0.0, 0.5], Box(0, 9, (2,)), None),
        (Box(0, 9, (2,), np.int8), [300, -300], Box(-np.inf, np.inf, (2,)), None),
        (Box(0, 9, (2,), np.int8), [1, 300], Box(0, 9, (2,), np.int8), "holds 300"),
    ],
)
def test_no_cast_is_silent(backend, env, space, values, held_in, warning, caplog):
    with backend(EnvFactory.resolve(None, env, {"space": space, "values": values}), 2) as envs:
        seen = [envs.reset(0)["observation"].flat[0]]
        seen.append(envs.step(np.zeros(2, int)).obs["observation"].flat[0])
        assert envs.spec.observation_space == held_in
    assert (seen == values) == (not warning) == (not caplog.text)
    assert (warning or "") in caplog.text


def test_environments_agree_on_floats_if_one_needs_them():
    def make(rank):
        return Shows(BYTES, [0.5 * rank])

    with trainer.DummyVecEnv(EnvFactory.resolve(None, make, index_kwarg="rank"), 2) as envs:
        assert envs.reset(0)["observation"][:, 0, 0, 0].tolist() == [0, 0.5]


def test_a_run_keeps_the_type_that_it_began_with(tmp_path, monkeypatch, caplog):
    settings = {"env_class": Shows, "env_kwargs": {"space": BYTES, "values": [0.5]}}
    with monkeypatch.context() as patch:
        patch.setattr(completion, "float_bounds", lambda *_: None)
        train(tmp_path / "bytes", **settings, n_epochs=1)
    caplog.clear()
    with held(tmp_path / "bytes", **settings) as run:
        assert run.policy.observation_space == BYTES and "does not fit the uint8" in caplog.text
    train(tmp_path / "floats", **settings, n_epochs=1, eval_env_kwargs={"values": [0.0]})
    assert "observation is declared as uint8" in caplog.text
    assert trainer.load_policy(tmp_path / "floats").observation_space.dtype == np.float32


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int32, np.uint64])
def test_a_loss_is_found_exactly_where_the_cast_changes_a_value(dtype):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for value in [0, 1, -1, 2, 0.5, 127, 128.0, 255, 256, -129, 2**31, 1e30, np.nan]:
        fits = value % 1 == 0 and low <= value <= high
        assert (first_loss(np.array([0, value]), np.dtype(dtype)) is None) == fits, value
