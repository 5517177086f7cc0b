"""Room for research: a step's info, a policy's extras, a user's head, and copies of our files."""

import ast
import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from offline.making import played, saved
from torch import nn

import trainer
from support.envs import Walk
from support.runs import held, metrics, small, train
from trainer.algorithms.core import losses


class Costly(Walk):
    """Its cost is minus twice its reward, so any row of a batch shows whether the two line up."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, info | {"cost": -2 * reward}


class Remembering(trainer.SoftHead):
    extras = {"twice": (2,)}  # noqa: RUF012

    def act(self, latent, mask, state, deterministic):
        action, changed = super().act(latent, mask, state, deterministic)
        return action, changed | {"twice": 2 * action}


class Beta(trainer.Head):
    extras = {"twice": (2,)}  # noqa: RUF012

    def __init__(self, spec, inputs):
        super().__init__(spec, actions="scaled")
        self.output = nn.Linear(inputs, 2 * spec.action_size)

    def forward(self, latent, mask):
        return torch.distributions.Beta(*(1 + F.softplus(self.output(latent))).chunk(2, 1))

    def act(self, latent, mask, state, deterministic):
        action, _ = super().act(latent, mask, state, deterministic)
        return action, {"twice": 2 * action}


class CheckedSAC(trainer.SAC):
    def update(self, batch, with_actor):
        return super().update(batch, with_actor) | {
            "loss/info": (batch.info["cost"] + 2 * batch.reward).abs().max(),
            "loss/extra": (batch.extras["twice"] - 2 * batch.action).abs().max(),
            "loss/cost": batch.info["cost"].mean(),
        }


class CheckedPPO(trainer.PPO):
    """With a discount of 0, a target is the step's reward."""

    def update(self, batch):
        return super().update(batch) | {
            "loss/info": (batch.info["cost"] + 2 * batch.target).abs().max(),
            "loss/extra": (batch.extras["twice"] - 2 * batch.action).abs().max(),
            "loss/cost": batch.info["cost"].mean(),
        }


SAC = functools.partial(CheckedSAC, **small("SAC").keywords, head_class=Remembering)
PPO = functools.partial(CheckedPPO, **small("PPO").keywords, head_class=Beta, gamma=0)
COSTLY = {"env_class": Costly, "env_kwargs": {"discrete": False}, "info_keys": ["cost"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": SAC, "accelerate": True},
        {"algorithm": functools.partial(SAC, return_steps=3, sampler=trainer.Prioritized)},
        {"algorithm": SAC, "async_mode": True},
        {"algorithm": PPO},
        {"algorithm": functools.partial(PPO, recurrent=True, sequence_length=4)},
    ],
    ids=["sac", "n-step", "async", "ppo", "recurrent"],
)
def test_info_and_extras_reach_the_loss_with_their_own_steps_also_after_resuming(
    settings, tmp_path, caplog
):
    for n_epochs in (1, 2):
        train(tmp_path, **COSTLY, **{"accelerate": False} | settings, n_epochs=n_epochs)
    for row in metrics(tmp_path):
        assert row["loss/cost"] > 0.1 and row["loss/info"] < 1e-5 and row["loss/extra"] == 0
    assert "eager" not in caplog.text


def test_asking_for_what_is_not_stored_says_how_to_store_it(tmp_path):
    with pytest.raises(KeyError, match="'cost' is not stored. List it in train_rl.info_keys"):
        train(tmp_path, **COSTLY | {"info_keys": []}, algorithm=PPO)


def test_a_dataset_cannot_share_a_buffer_with_info(tmp_path):
    data = saved(tmp_path / "data.npz", played(Walk(discrete=False)))
    with pytest.raises(trainer.ConfigError, match="stores 'cost' with each step"):
        train(tmp_path / "run", **COSTLY, algorithm=small("SAC"), dataset=data)


def test_a_policy_with_a_users_head_loads_with_that_head(tmp_path):
    observation = np.ones(3, np.float32)
    with held(tmp_path, **COSTLY, algorithm=PPO, n_epochs=1, accelerate=False) as run:
        run.train()
        action, value = run.policy.act(observation), run.policy.value(observation)
    with pytest.raises(trainer.ConfigError, match=r"head of its own \(Beta\)"):
        trainer.load_policy(tmp_path)
    policy = trainer.load_policy(tmp_path, head=Beta)
    assert policy.act(observation).tolist() == action.tolist()
    assert policy.value(observation) == value
    assert policy.act(observation, deterministic=False).tolist() != action.tolist()


class Forgetful(Beta):
    extras = {"twice": (2,), "other": ()}  # noqa: RUF012


class Undeclared(Beta):
    extras = {}  # noqa: RUF012


class Wide(Beta):
    def forward(self, latent, mask):
        return torch.distributions.Normal(self.output(latent), 1.0)


class Narrow(trainer.Head):
    def __init__(self, spec, inputs):
        super().__init__(spec)

    def forward(self, latent, mask):
        return torch.distributions.Categorical(logits=latent[:, :1])


class Mixed(Narrow):
    def forward(self, latent, mask):
        weights = torch.distributions.Categorical(logits=latent)
        return torch.distributions.MixtureSameFamily(weights, torch.distributions.Normal(latent, 1))


class Transformed(Narrow):
    """A Gaussian with a mean of 3 and a deviation of 2, for which torch has no mode or entropy."""

    def forward(self, latent, mask):
        base = torch.distributions.Normal(torch.ones_like(latent[:, :2]), 1)
        stretch = torch.distributions.AffineTransform(1, 2)
        return torch.distributions.TransformedDistribution(base, stretch)


def test_a_transformed_distribution_has_a_mode_and_an_entropy(tmp_path):
    algorithm = small("PPO", head_class=Transformed)
    with held(tmp_path, **COSTLY, algorithm=algorithm, accelerate=False) as run:
        distribution = run.algorithm.policy.head(torch.zeros(20_000, 2), None)
    assert distribution.mode()[0].tolist() == [3, 3]
    exact = 2 * torch.distributions.Normal(3, 2).entropy().item()
    assert distribution.entropy().mean().item() == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "discrete", "message"),
    [
        ({"head_class": Narrow}, True, r"a Categorical of \d options .* gave one of 1"),
        ({"head_class": Mixed}, False, "MixtureSameFamily, which lacks a `mode`"),
        ({"head_class": Forgetful}, False, r"the extra 'other' from `act` of shape \[3\]"),
        ({"head_class": Undeclared}, False, "returns 'twice', which is in neither"),
        ({"head_class": Wide}, False, r"an action of shape \[3, 2\] .* gave \[3, 4\]"),
        ({"head_class": Beta}, True, "has scaled actions, which Discrete"),
        ({"head_class": Beta, "log_std_init": -1}, False, "log_std_init"),
        ({"head_class": nn.Identity}, False, "a subclass of trainer.Head"),
    ],
)
def test_a_faulty_head_is_refused_before_training(settings, discrete, message, tmp_path):
    with pytest.raises(trainer.ConfigError, match=message):
        train(tmp_path, algorithm=small("PPO", **settings), env_kwargs={"discrete": discrete})


@pytest.mark.parametrize("name", ["PPO", "SAC", "PQN", "TD7", "CrossQ", "LagrangianPPO"])
def test_a_copy_of_our_file_trains_the_same_with_public_imports_only(name, cli):
    source = Path(sys.modules[getattr(trainer, name).__module__].__file__).read_text("utf-8")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("trainer.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.level or "trainer" in node.module):
            assert node.module == "trainer"
            assert {alias.name for alias in node.names} <= set(trainer.__all__)

    def run(folder, reference, first_line=""):
        settings = {"env_class": "support.envs:Walk", "env_kwargs": {"discrete": name == "PQN"}}
        settings |= {"n_envs": 2, "steps_per_epoch": 32, "n_epochs": 1}
        settings |= {"vec_env_class": "DummyVecEnv", "eval_every": 0, "accelerate": False}
        lines = [first_line, f"train_rl.algorithm = @{reference}"]
        lines += [f"train_rl.{key} = {value!r}" for key, value in settings.items()]
        lines += [f"{reference}.{key} = {value!r}" for key, value in small(name).keywords.items()]
        Path(f"{folder}.gin").write_text("\n".join(lines))
        status, _, err = cli(f"--config_file={folder}.gin", f"--output_dir={folder}")
        assert status == 0, err
        return metrics(folder)

    module = f"my_{name.lower()}"
    for cls in {name, "REDQ", "DroQ"}:  # Gin would keep the names, for later tests too.
        source = source.replace(cls, f"My{cls}")
    Path(f"{module}.py").write_text(source, "utf-8")
    assert run("copy", f"My{name}", f"import {module}") == run("ours", name)
    assert f"import {module}" in Path("copy/config.gin").read_text("utf-8")


@pytest.mark.parametrize(
    ("loss", "shapes"),
    [
        (losses.td_loss, [(2, 5, 1), (5,), (5,)]),
        (losses.td_loss, [(2, 5), (5, 1), (5,)]),
        (losses.td_loss, [(5, 1), (5,), (5,)]),
        (losses.value_loss, [(5, 1), (5,)]),
        (losses.likelihood_loss, [(5, 1), (5,)]),
        (losses.quantile_huber_loss, [(5, 3), (5,)]),
    ],
)
def test_a_loss_refuses_shapes_that_would_broadcast(loss, shapes):
    with pytest.raises(ValueError, match=r"must be \[.*batch"):
        loss(*map(torch.zeros, shapes))
