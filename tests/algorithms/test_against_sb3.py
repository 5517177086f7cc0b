"""From the same weights and data, our losses and gradients are Stable-Baselines3's."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.torch_layers import BatchRenorm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples, RolloutBufferSamples

import trainer
from support.envs import Spaces
from trainer.algorithms.core.algorithm import Setup
from trainer.algorithms.core.on_policy import Samples
from trainer.envs.spec import EnvSpec
from trainer.experience.batches import Batch

ROWS, OBS = 64, gym.spaces.Box(-9, 9, (5,))
DISCRETE, BOX = gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (2,))


def both(name, actions, theirs=None, **settings):
    model = getattr(sb3, name)(
        "MlpPolicy", Spaces(OBS, actions), device="cpu", **settings | (theirs or {})
    )
    model.set_logger(Logger(None, []))
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    options = {"hidden_sizes": [32, 32]} if theirs else {}
    return getattr(trainer, name)(Setup(EnvSpec.of(OBS, actions)), **settings | options), model


def parameters(*modules):
    return [p for m in modules for p in ([m] if isinstance(m, torch.Tensor) else m.parameters())]


def stacked(critic, of=lambda p: p):
    """Their separate critics in the order and shapes of our ensemble's parameters."""
    layers = list(
        zip(
            *([m for m in q if isinstance(m, torch.nn.Linear)] for q in critic.q_networks),
            strict=True,
        )
    )
    weights = [torch.stack([of(m.weight).t() for m in same]) for same in layers]
    return weights + [torch.stack([of(m.bias)[None] for m in same]) for same in layers]


@torch.no_grad()
def load(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        own.copy_(other)


def assert_same_gradient(optimizer, gradients):
    """After one step, our optimiser's first moment is the gradient that it was given."""
    expected = torch.cat([g.reshape(-1) for g in gradients])
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(
        optimizer.first_moment, expected, rtol=1e-4, atol=2e-6 * expected.abs().max().item()
    )


def assert_same_losses(metrics, model, **names):
    for ours, theirs in names.items():
        assert metrics[f"loss/{ours}"] == pytest.approx(
            model.logger.name_to_value[f"train/{theirs}"], rel=1e-5, abs=1e-6
        )


@pytest.mark.parametrize(
    ("name", "actions", "settings"),
    [
        ("PPO", DISCRETE, {"n_epochs": 1, "ent_coef": 0.01}),
        ("PPO", BOX, {"n_epochs": 1, "ent_coef": 0.01, "clip_range_vf": 0.1, "max_grad_norm": 100}),
        ("PPO", BOX, {"n_epochs": 1, "ent_coef": 0.01, "use_sde": True}),
        ("A2C", DISCRETE, {"ent_coef": 0.01}),
        ("A2C", BOX, {"normalize_advantage": True}),
    ],
)
def test_on_policy(name, actions, settings):
    ours, model = both(name, actions, **settings)
    net, extractor = model.policy, model.policy.mlp_extractor
    log_std = [net.log_std] if actions is BOX else []
    theirs = parameters(
        extractor.policy_net, *log_std, net.action_net, extractor.value_net, net.value_net
    )
    load(ours.network.parameters(), theirs)
    obs = torch.randn(ROWS, 5)
    with torch.no_grad():
        net.reset_noise(ROWS) if settings.get("use_sde") else None
        action, value, log_prob = net(obs)
    log_prob, value = log_prob + 0.3 * torch.randn(ROWS), value[:, 0] + 0.2 * torch.randn(ROWS)
    advantage, target = torch.randn(2, ROWS)
    model.rollout_buffer.get = lambda *a, **k: [
        RolloutBufferSamples(obs, action, value, log_prob, advantage, target)
    ]
    model.train()

    metrics = ours.update(Samples({"observation": obs}, action, log_prob, value, target, advantage))
    assert ours.captured[0].fallback is None
    assert_same_losses(
        metrics,
        model,
        value="value_loss",
        policy="policy_gradient_loss" if name == "PPO" else "policy_loss",
    )
    assert_same_gradient(ours.optimizer, [p.grad for p in theirs])
    torch.testing.assert_close(list(ours.network.parameters()), theirs, atol=2e-5, rtol=0)
    if name == "PPO":
        assert 0.1 < metrics["diagnostics/clip_fraction"] < 0.9
        assert metrics["diagnostics/approx_kl"] == pytest.approx(
            model.logger.name_to_value["train/approx_kl"], rel=1e-4
        )


SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "buffer_size": 1000}


def replay_batch(model, action):
    obs, following, reward = torch.randn(ROWS, 5), torch.randn(ROWS, 5), torch.randn(ROWS)
    terminated = (torch.rand(ROWS) < 0.3).float()
    samples = ReplayBufferSamples(
        obs, action.view(ROWS, -1), following, terminated[:, None], reward[:, None]
    )
    model.replay_buffer.sample = lambda *a, **k: samples
    leaves = {"observation": obs}, {"observation": following}
    return Batch(
        leaves[0], action, reward, 0.99 * (1 - terminated), leaves[1], torch.ones(ROWS), None
    )


def test_dqn():
    ours, model = both("DQN", DISCRETE, SMALL)
    load(ours.policy.parameters(), model.q_net.parameters())
    load(ours.target.parameters(), model.q_net_target.parameters())
    batch = replay_batch(model, torch.randint(3, (ROWS,)))
    model.train(1)
    assert_same_losses(ours.update(batch), model, q="loss")
    assert_same_gradient(ours.optimizer, [p.grad for p in model.q_net.parameters()])


def keep_critic_gradients(model):
    """Their actor's backward pass adds to the critic's gradients, so read them at the step."""
    kept = []
    model.critic.optimizer.register_step_pre_hook(
        lambda *_: kept.extend(copy.deepcopy(stacked(model.critic, lambda p: p.grad)))
    )
    return kept


def test_td3():
    ours, model = both("TD3", BOX, SMALL, policy_delay=1)
    load(parameters(ours.policy, ours.actor_target), parameters(model.actor, model.actor_target))
    load(
        parameters(ours.critic, ours.critic_target),
        stacked(model.critic) + stacked(model.critic_target),
    )
    batch, critic_gradients = (
        replay_batch(model, torch.rand(ROWS, 2) * 2 - 1),
        keep_critic_gradients(model),
    )
    torch.manual_seed(1)
    model.train(1)
    torch.manual_seed(1)
    assert_same_losses(
        ours.update(batch, with_actor=True), model, critic="critic_loss", actor="actor_loss"
    )
    assert_same_gradient(ours.critic_optimizer, critic_gradients)
    assert_same_gradient(ours.actor_optimizer, [p.grad for p in model.actor.parameters()])
    torch.testing.assert_close(parameters(ours.critic_target), stacked(model.critic_target))


def test_sac():
    ours, model = both("SAC", BOX, SMALL)
    load(ours.policy.parameters(), model.actor.parameters())
    load(
        parameters(ours.critic, ours.critic_target),
        stacked(model.critic) + stacked(model.critic_target),
    )
    load([ours.temperature.log_alpha, model.log_ent_coef], [torch.tensor(-0.7)] * 2)
    batch, critic_gradients = (
        replay_batch(model, torch.rand(ROWS, 2) * 2 - 1),
        keep_critic_gradients(model),
    )
    torch.manual_seed(1)
    for_target, for_actor = torch.randn(ROWS, 2), torch.randn(ROWS, 2)
    noise, distribution = (
        [for_target, for_actor],
        model.actor.action_dist,
    )  # they draw in the other order

    def sample():
        distribution.gaussian_actions = (
            distribution.distribution.loc + distribution.distribution.scale * noise.pop()
        )
        return distribution.gaussian_actions.tanh()

    distribution.sample, distribution.epsilon = sample, 0.0  # their guard against log(0) is a bias
    model.train(1)
    torch.manual_seed(1)
    assert_same_losses(
        ours.update(batch, with_actor=True), model, critic="critic_loss", actor="actor_loss"
    )
    assert_same_gradient(ours.critic_optimizer, critic_gradients)
    assert_same_gradient(ours.temperature.optimizer, [model.log_ent_coef.grad])
    expected = torch.cat([p.grad.reshape(-1) for p in model.actor.parameters()])
    np.testing.assert_allclose(ours.actor_optimizer.first_moment, expected, rtol=1e-3, atol=1e-5)


def renorm_state(networks, names):
    """These tensors of their separate networks' BatchRenorm layers, stacked as in our ensemble."""
    layers = zip(*([m for m in net if isinstance(m, BatchRenorm)] for net in networks), strict=True)
    return [torch.stack([names(m)[i][None] for m in same]) for same in layers for i in range(2)]


@pytest.mark.parametrize("passes", [0, 200_000], ids=["batch norm", "renormalised"])
def test_crossq(passes):
    # Once warm, they leave eps out of two terms of the paper's formula. That shows unless it is far
    # below every variance, and a dead ReLU has none.
    eps = {"batch_norm_eps": 1e-9 if passes else 1e-3}
    activation = torch.nn.Tanh if passes else torch.nn.ReLU
    policy = {"net_arch": {"pi": [32, 32], "qf": [32, 32]}, "activation_fn": activation} | eps
    model = sb3_contrib.CrossQ(
        "MlpPolicy", Spaces(OBS, BOX), buffer_size=1000, policy_delay=1, policy_kwargs=policy
    )
    model.set_logger(Logger(None, []))
    sizes = {"hidden_sizes": [32, 32], "critic_hidden_sizes": [32, 32]}
    ours = trainer.CrossQ(
        Setup(EnvSpec.of(OBS, BOX)), **sizes, **eps, activation=activation.__name__.lower()
    )
    for layer in model.policy.modules():
        if isinstance(layer, BatchRenorm):
            layer.steps += passes
            layer.ra_mean.uniform_(-0.5, 0.5), layer.ra_var.uniform_(0.05, 2)
            layer.scale.data.uniform_(0.7, 1.3), layer.bias.data.uniform_(-0.2, 0.2)

    def statistics():
        of_actor = [x for x in model.actor.buffers() if x.ndim]
        return of_actor + renorm_state(model.critic.q_networks, lambda m: (m.ra_mean, m.ra_var))

    def of_critic(of):
        norms = renorm_state(model.critic.q_networks, lambda m: (of(m.scale), of(m.bias)))
        return stacked(model.critic, of) + norms

    buffers = [*ours.policy.body.buffers(), *ours.critic.ensemble.buffers()]
    load([x for x in buffers if x.ndim], statistics())
    [x.fill_(passes) for x in buffers if not x.ndim]
    load(ours.policy.parameters(), model.actor.parameters())
    load(ours.critic.parameters(), of_critic(lambda p: p))
    batch, critic_gradients = replay_batch(model, torch.rand(ROWS, 2) * 2 - 1), []
    model.critic.optimizer.register_step_pre_hook(
        lambda *_: critic_gradients.extend(of_critic(lambda p: p.grad.clone()))
    )
    model.actor.action_dist.epsilon = 0.0
    torch.manual_seed(1)
    model.train(1)
    torch.manual_seed(1)
    metrics = ours.update(batch, with_actor=True)

    assert ours.captured[0].fallback is None
    for tag in ("critic", "actor"):
        theirs = model.logger.name_to_value[f"train/{tag}_loss"]
        assert metrics[f"loss/{tag}"] == pytest.approx(theirs, rel=1e-3)
    for optimizer, gradients, theirs in [
        (ours.critic_optimizer, critic_gradients, model.critic.optimizer),
        (ours.actor_optimizer, [p.grad for p in model.actor.parameters()], model.actor.optimizer),
    ]:
        expected = torch.cat([g.reshape(-1) for g in gradients])
        assert (optimizer.first_moment - expected).norm() < 2e-3 * expected.norm()
        assert optimizer.betas == theirs.defaults["betas"]
    torch.testing.assert_close([x for x in buffers if x.ndim], statistics())
