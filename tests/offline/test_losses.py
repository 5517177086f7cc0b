"""The offline losses against their papers' formulas, written out with loops."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from offline.making import tiny

from trainer.accelerate.capture import Accelerator
from trainer.algorithms.core.algorithm import Setup
from trainer.envs.spec import EnvSpec
from trainer.experience.batches import Batch
from trainer.networks.actions import Enumerated, Scaled

ROWS = range(6)
both_kinds = pytest.mark.parametrize("discrete", [True, False])


def build(name, discrete, **settings):
    actions = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,))
    spec = EnvSpec.of(spaces.Box(-9, 9, (4,)), actions).with_masks(discrete)
    algorithm = tiny(name, **settings)(Setup(spec, accelerator=Accelerator(False)))
    with torch.no_grad():
        for parameter in algorithm.parameters():  # so that targets differ from their sources
            parameter.add_(0.2 * torch.randn_like(parameter))
    action = torch.tensor([0, 1, 2, 2, 0, 1]) if discrete else torch.rand(6, 2) * 2 - 1
    obs, following = ({"observation": torch.randn(6, 4)} for _ in range(2))
    if discrete:
        obs["action_mask"] = torch.arange(3) != torch.tensor([1, 0, 3, 1, 3, 3])[:, None]
        following["action_mask"] = obs["action_mask"].flip(0)
    discount = torch.tensor([0.9, 0.81, 0, 0.9, 0.9, 0])
    return algorithm, Batch(obs, action, torch.randn(6), discount, following, torch.rand(6), None)


def row(obs, i):
    return {name: leaf[i : i + 1] for name, leaf in obs.items()}


def q_values(critic, obs, i, action):
    """One number for each critic."""
    return critic(row(obs, i), torch.as_tensor(action)[None]).flatten().tolist()


def legal(obs, i):
    return [a for a in range(3) if obs["action_mask"][i, a]]


def normal_density(x, mean, std):
    return math.exp(-((x - mean) ** 2) / (2 * std**2)) / (std * math.sqrt(2 * math.pi))


@torch.no_grad()
def chance(policy, obs, i, action, bounded=False):
    """π(action | s), from the raw outputs of the last layer."""
    out = policy.head.output(policy.body(obs["observation"][i])).tolist()
    if "action_mask" in obs:
        return math.exp(out[action]) / sum(math.exp(out[a]) for a in legal(obs, i))
    means, stds = map(math.tanh, out) if bounded else out, policy.head.log_std.exp().tolist()
    return math.prod(map(normal_density, action.tolist(), means, stds))


def weighted_mean(b, terms):
    return pytest.approx(sum(b.weight[i].item() * float(terms[i]) for i in ROWS) / 6, rel=1e-4)


@both_kinds
def test_bc(discrete):
    bc, b = build("BC", discrete)
    terms = [-math.log(chance(bc.policy, b.obs, i, b.action[i])) for i in ROWS]
    assert bc.loss(b).item() == weighted_mean(b, terms)
    assert bc.held_out_losses(b)["loss/held_out"].tolist() == pytest.approx(terms, rel=1e-4)


@both_kinds
def test_iql(discrete):
    iql, b = build("IQL", discrete, expectile=0.8, beta=4.0, max_weight=2.0)
    with torch.no_grad():
        iql.value.output.bias += iql.value_loss(b)[1].mean()
    values, following = iql.value(b.obs).tolist(), iql.value(b.next_obs).tolist()
    u = [min(q_values(iql.critic_target, b.obs, i, b.action[i])) - values[i] for i in ROWS]
    assert min(u) < 0 < max(u) and math.exp(4 * max(u)) > 2  # both sides, and the cap
    loss, advantage = iql.value_loss(b)
    assert loss.item() == weighted_mean(b, [(0.2 if x < 0 else 0.8) * x * x for x in u])

    y = [b.reward[i] + b.discount[i] * following[i] for i in ROWS]
    errors = [
        sum((y[i] - q) ** 2 for q in q_values(iql.critic, b.obs, i, b.action[i])) for i in ROWS
    ]
    assert iql.critic_loss(b)[0].item() == weighted_mean(b, errors)

    logs = [math.log(chance(iql.policy, b.obs, i, b.action[i], bounded=True)) for i in ROWS]
    terms = [-min(math.exp(4 * u[i]), 2) * logs[i] for i in ROWS]
    assert iql.actor_loss(b, advantage).item() == weighted_mean(b, terms)


@pytest.mark.parametrize("backup_entropy", [False, True])
def test_discrete_cql(backup_entropy):
    cql, b = build("CQL", True, conservative_weight=3.0, backup_entropy=backup_entropy)
    terms = []
    for i in ROWS:
        later = 0
        for a in legal(b.next_obs, i):
            p, q = (
                chance(cql.policy, b.next_obs, i, a),
                q_values(cql.critic_target, b.next_obs, i, a),
            )
            later += p * (min(q) - backup_entropy * 0.3 * math.log(p))
        y, term = b.reward[i] + b.discount[i] * later, 0
        for k, q in enumerate(q_values(cql.critic, b.obs, i, b.action[i])):
            total = sum(math.exp(q_values(cql.critic, b.obs, i, a)[k]) for a in legal(b.obs, i))
            term += 3 * (math.log(total) - q) + 0.5 * (q - y) ** 2
        terms.append(term)
    assert cql.critic_loss(b, 0.3)[0].item() == weighted_mean(b, terms)


def test_box_cql():
    cql, b = build("CQL", False, conservative_weight=3.0, n_sampled_actions=4)
    torch.manual_seed(5)
    for_target, for_policy, uniform = torch.randn(6, 2), torch.randn(4, 6, 2), torch.rand(4, 6, 2)

    def drawn(obs, i, noise):
        """tanh(μ + σ ε), and its density."""
        policy = cql.policy(row(obs, i))
        mean, std = policy.mean[0].detach().double(), policy.log_std[0].detach().exp().double()
        u = mean + std * noise
        density = math.prod(map(normal_density, u, mean, std)) / (1 - u.tanh() ** 2).prod()
        return u.tanh().float(), density.item()

    terms = []
    for i in ROWS:
        later = min(
            q_values(cql.critic_target, b.next_obs, i, drawn(b.next_obs, i, for_target[i])[0])
        )
        y, term = b.reward[i] + b.discount[i] * later, 0
        samples = [drawn(b.obs, i, noise) for noise in for_policy[:, i]]
        samples += [(2 * x - 1, 1 / 4) for x in uniform[:, i]]
        for k, q in enumerate(q_values(cql.critic, b.obs, i, b.action[i])):
            total = sum(math.exp(q_values(cql.critic, b.obs, i, a)[k]) / p for a, p in samples) / 8
            term += 3 * (math.log(total) - q) + 0.5 * (q - y) ** 2
        terms.append(term)
    torch.manual_seed(5)
    assert cql.critic_loss(b, 0.3)[0].item() == weighted_mean(b, terms)


@torch.no_grad()
def test_the_sampled_soft_maximum_estimates_the_integral():
    cql, b = build("CQL", False, n_sampled_actions=20_000)
    cql.policy.head.log_std.weight.zero_(), cql.policy.head.log_std.bias.zero_()
    cql.policy.head.output.weight.mul_(0.1)
    middles = (torch.arange(100) + 0.5) / 50 - 1
    grid = torch.cartesian_prod(middles, middles)
    q = cql.critic({"observation": b.obs["observation"][:1].expand(10_000, 4)}, grid)
    integral = 4 * q.exp().mean((1, 2))
    assert cql.soft_maximum(row(b.obs, 0))[:, 0] == pytest.approx(integral.log(), abs=0.1)


def test_td3_bc_scales_q_by_a_constant():
    td3, b = build("TD3", False)
    actions = td3.policy(b.obs)
    q = [td3.critic(row(b.obs, i), actions[i : i + 1])[0, 0, 0] for i in ROWS]
    scale = 2.5 / (sum(abs(x.item()) for x in q) / 6)
    expected = sum(-scale * q[i] + ((actions[i] - b.action[i]) ** 2).sum() / 2 for i in ROWS) / 6
    loss, gradient = td3.actor_loss(b), td3.actor_optimizer.gradient
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(gradient(loss), gradient(expected))


@both_kinds
def test_each_loss_moves_only_its_own_network(discrete):
    def moved(algorithm, loss):
        names, weights = zip(*algorithm.named_parameters(), strict=True)
        pairs = [(name, w) for name, w in zip(names, weights, strict=True) if w.requires_grad]
        found = torch.autograd.grad(loss, [w for _, w in pairs], allow_unused=True)
        return {
            name.split(".")[0] for (name, _), g in zip(pairs, found, strict=True) if g is not None
        }

    iql, b = build("IQL", discrete)
    value_loss, advantage = iql.value_loss(b)
    assert moved(iql, value_loss) == {"value"}
    assert moved(iql, iql.critic_loss(b)[0]) == {"critic"}
    assert moved(iql, iql.actor_loss(b, advantage)) == {"policy"}
    cql, b = build("CQL", discrete)
    assert moved(cql, cql.critic_loss(b, 0.3)[0]) == {"critic"}


def test_a_packed_action_goes_back_to_the_heads_own():
    inf, obs = np.inf, spaces.Box(-1, 1, (1,))
    low, high = np.array([[-2, 10, -inf, 1, -inf, 3], [2, 30, inf, inf, -5, 3]], np.float32)
    scaled = Scaled(EnvSpec.of(obs, spaces.Box(low, high)))
    own = (torch.rand(500, 6) * 1.98 - 0.99) * torch.tensor([1, 1, 1, 1, 1, 0])
    np.testing.assert_allclose(scaled.inverse(scaled(own).numpy()), own, atol=1e-5)

    mixed = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Discrete(4, start=-1)])
    enumerated = Enumerated(EnvSpec.of(obs, mixed))
    assert enumerated.inverse(enumerated(torch.arange(24)).numpy()).tolist() == list(range(24))
