"""Every algorithm on tiny tasks whose answers are known."""

import functools

import numpy as np
import pytest
import torch

import trainer
from support import envs
from support.runs import ON_ROLLOUTS, PAIRS, RAINBOW, held, metrics, small, train
from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.td7 import embedding
from trainer.experience.ring import Experience

GAMMA = 0.7
CASES = [(*pair, {}) for pair in PAIRS] + [
    ("DQN", True, RAINBOW | {"sampler": trainer.Prioritized})
]
every_algorithm = pytest.mark.parametrize(("name", "discrete", "options"), CASES)


@pytest.fixture
def learned(tmp_path):
    def learn(env, name, discrete, options):
        settings = {"gamma": GAMMA, "learning_rate": trainer.linear(1e-2), "hidden_sizes": [32]}
        settings |= {"learning_rate": trainer.linear(3e-3)} if name == "TD7" else {}
        if name not in ON_ROLLOUTS:
            settings |= {
                "buffer_size": 2000,
                "batch_size": 32,
                "train_freq": 2,
                "gradient_steps": 2,
            }
            settings |= {"tau": 0.05} if name not in ("DQN", "TD7", "CrossQ") else {}
            settings |= (
                {"ent_coef": 0.01} if name in ("SAC", "REDQ", "DroQ", "TQC", "CrossQ") else {}
            )
            settings |= {"action_noise": 0.7} if name in ("DDPG", "TD3", "TD7") else {}
        elif name == "AWR":
            settings |= {"critic_steps": 10, "actor_steps": 10, "buffer_size": 256}
        algorithm = small(name, **settings | options)
        steps = 8000 if name in ON_ROLLOUTS else 3000
        with held(
            tmp_path,
            env_class=env,
            env_kwargs={"discrete": discrete},
            algorithm=algorithm,
            n_envs=4,
            steps_per_epoch=steps,
            n_epochs=1,
            eval_every=0,
        ) as run:
            run.train()
            assert [one.fallback for one in run.algorithm.captured if one.fallback] == []
            return run.algorithm, trainer.load_policy(tmp_path)

    return learn


@torch.no_grad()
def value(algorithm, observation):
    obs = {"observation": torch.tensor([observation]).float()}
    if isinstance(algorithm, trainer.OnPolicy):
        return algorithm.value_for_returns(obs).item()
    if isinstance(algorithm, trainer.DQN):
        return (
            algorithm.policy.head(algorithm.policy.body(obs["observation"]), None, 0)
            .mean(2)
            .max()
            .item()
        )
    action, _ = algorithm.policy.act(obs, {}, deterministic=True)
    if isinstance(algorithm, trainer.TD7):
        return algorithm.critic(obs, embedding(algorithm.actor, obs), action).mean().item()
    return algorithm.critic(obs, action).mean().item()


def sign(action):
    return 2 * action - 1 if np.ndim(action) == 0 else np.sign(action[0])


@every_algorithm
def test_a_constant_value(learned, name, discrete, options):
    algorithm, _ = learned(envs.ConstantValue, name, discrete, options)
    assert value(algorithm, (1, 0)) == pytest.approx(1, abs=0.05)


@every_algorithm
def test_a_discounted_value(learned, name, discrete, options):
    algorithm, _ = learned(envs.DiscountedValue, name, discrete, options)
    assert [value(algorithm, obs) for obs in ((1, 0), (0, 1))] == pytest.approx(
        [GAMMA, 1], abs=0.06
    )


@every_algorithm
def test_an_action_that_depends_on_the_observation(learned, name, discrete, options):
    _, policy = learned(envs.Matching, name, discrete, options)
    assert [sign(policy.act([cue, 0])) for cue in (-1, 1)] == [-1, 1]


@every_algorithm
def test_a_truncation_bootstraps_from_the_final_observation(learned, name, discrete, options):
    _, policy = learned(envs.Bootstrap, name, discrete, options)
    assert sign(policy.act(envs.Bootstrap.HALL)) == 1


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda step: step._replace(final_obs=step.obs),
        lambda step: step._replace(terminated=step.terminated | step.truncated),
    ],
    ids=["from the next episode", "not at all"],
)
def test_the_bootstrap_task_fails_when_bootstrapping_is_broken(learned, name, damage, monkeypatch):
    add = Experience.add
    monkeypatch.setattr(
        Experience, "add", lambda self, action, step: add(self, action, damage(step))
    )
    _, policy = learned(envs.Bootstrap, name, True, {})
    assert policy.act(envs.Bootstrap.HALL) == 0


@every_algorithm
def test_each_replayed_update_equals_eager_from_the_same_state(
    name, discrete, options, tmp_path, monkeypatch
):
    counted, compared = Algorithm._counted_update, []

    def both_ways(self, *args, **kwargs):
        before, generator = (
            {k: x.clone() for k, x in self.state_dict().items()},
            torch.get_rng_state(),
        )
        eager = self._update._call_eagerly((args, kwargs))
        after = {k: x.clone() for k, x in self.state_dict().items()}
        self.load_state_dict(before)
        torch.set_rng_state(generator)
        replayed = counted(self, *args, **kwargs)
        assert self._update.fallback is None
        for tag, expected in eager.items():
            np.testing.assert_allclose(replayed[tag], expected, rtol=1e-4, atol=1e-5)
        for key, x in self.state_dict().items():
            # Adam turns the rounding of a gradient that is truly zero into a step of some size.
            close = torch.isclose(x, after[key], rtol=1e-4, atol=2e-6)
            assert close.all() if "moment" in key else (~close).sum() <= 5, key
        compared.append(float(self.learning_rate))
        return replayed

    monkeypatch.setattr(Algorithm, "_counted_update", both_ways)
    algorithm = small(name, learning_rate=trainer.linear(1e-2), **options)
    train(
        tmp_path,
        env_kwargs={"discrete": discrete},
        algorithm=algorithm,
        normalize_observations=True,
        eval_every=0,
    )
    assert len(set(compared)) >= 6


@pytest.mark.parametrize(("name", "rate"), [("SAC", 1), ("DQN", 0.25), ("REDQ", 20)])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_updates_follow_environment_steps_whatever_the_number_of_environments(
    name, rate, n_envs, tmp_path
):
    algorithm = small(name, gradient_steps=None, train_freq=1, learning_starts=0)
    train(
        tmp_path, algorithm=algorithm, n_envs=n_envs, steps_per_epoch=24, n_epochs=1, eval_every=0
    )
    assert metrics(tmp_path)[0]["gradient_steps"] == 24 * rate


@pytest.mark.parametrize("n_envs", [1, 5])
def test_hard_target_updates_count_environment_steps(n_envs, tmp_path, monkeypatch):
    copies = []
    monkeypatch.setattr(trainer.Target, "follow", lambda self, tau: copies.append(tau))
    train(
        tmp_path,
        algorithm=small("DQN", target_update_interval=50),
        n_envs=n_envs,
        steps_per_epoch=200,
        n_epochs=1,
    )
    assert copies == [1.0] * 4


@pytest.mark.parametrize("optimizer_class", [None, "torch.optim:Adam"])
def test_the_kl_limit_ends_the_passes_without_taking_the_step(optimizer_class, tmp_path):
    moved = []

    class Watched(trainer.PPO):
        def minibatches(self, *args):
            for batch in super().minibatches(*args):
                before = [parameter.clone() for parameter in self.parameters()]
                try:
                    yield batch
                finally:
                    moved.append(not all(map(torch.equal, before, self.parameters())))

    def steps_taken(target_kl):
        moved.clear()
        settings = small("PPO", n_epochs=3, learning_rate=0.03, target_kl=target_kl).keywords
        algorithm = functools.partial(Watched, **settings, optimizer_class=optimizer_class)
        train(tmp_path / str(target_kl), algorithm=algorithm, n_epochs=1)
        return moved

    assert steps_taken(None) == [True] * 12
    assert steps_taken(1e-5) == [True, False] * 2  # A rollout's first step has a KL of 0.


@pytest.mark.parametrize(("n_steps", "batch_size"), [(9, 4), (1, 64), (3, 1)])
def test_sizes_that_leave_a_single_row_still_train(n_steps, batch_size, tmp_path):
    train(tmp_path, algorithm=small("PPO", n_steps=n_steps, batch_size=batch_size), n_envs=1)
    assert np.isfinite(metrics(tmp_path)[-1]["loss/policy"])


def test_state_dependent_noise_is_held_between_draws(tmp_path):
    actions = []

    class Still(envs.Puzzle):
        def respond(self, choice):
            actions.append(choice)
            return (1, 0), 0.0, False, False

    algorithm = functools.partial(small("PPO", use_sde=True, sde_sample_freq=4), log_std_init=-3)
    train(
        tmp_path,
        env_class=Still,
        env_kwargs={"discrete": False},
        algorithm=algorithm,
        n_envs=1,
        steps_per_epoch=16,
        n_epochs=1,
        eval_every=0,
    )
    held = np.reshape(actions, (4, 4))
    assert (held == held[:, :1]).all() and len(set(held[:, 0])) == 4
