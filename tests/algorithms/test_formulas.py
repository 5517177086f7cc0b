"""Losses against the papers' formulas, written out with loops over the networks' outputs."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import trainer
from support.runs import PAIRS, small
from trainer.accelerate.capture import Accelerator
from trainer.algorithms.core.algorithm import Setup
from trainer.algorithms.core.on_policy import Samples
from trainer.envs.spec import EnvSpec
from trainer.experience.batches import Batch
from trainer.networks.layers import Ensemble, NoisyLinear

ROWS = 6


@pytest.fixture(autouse=True)
def _no_gradients_unless_asked(request):
    with torch.set_grad_enabled("moves" in request.node.name):
        yield


def build(name, discrete, **settings):
    actions = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(-1, 1, (2,))
    spec = EnvSpec.of(gym.spaces.Box(-9, 9, (4,)), actions)
    algorithm = small(name, **settings)(Setup(spec, accelerator=Accelerator(False)))
    with torch.no_grad():
        for parameter in algorithm.parameters():  # so that targets differ from their sources
            parameter.add_(0.2 * torch.randn_like(parameter))
    action = torch.randint(3, (ROWS,)) if discrete else torch.rand(ROWS, 2) * 2 - 1
    obs, following = ({"observation": torch.randn(ROWS, 4)} for _ in range(2))
    discount = torch.tensor([0.9, 0.81, 0, 0.9, 0.9, 0])
    return algorithm, Batch(
        obs, action, torch.randn(ROWS), discount, following, torch.rand(ROWS), None
    )


def huber(u):
    return 0.5 * u * u if abs(u) <= 1 else abs(u) - 0.5


def quantile_loss(thetas, ys):
    """The sum over quantiles of the mean over targets."""
    taus = [(2 * i + 1) / (2 * len(thetas)) for i in range(len(thetas))]
    terms = [
        abs(tau - float(y < theta)) * huber(y - theta)
        for tau, theta in zip(taus, thetas, strict=True)
        for y in ys
    ]
    return sum(terms) / len(ys)


def seeded(fn, *args):
    torch.manual_seed(5)
    return fn(*args)


@pytest.mark.parametrize("baseline", [True, False])
def test_reinforce(baseline):
    algorithm, b = build("REINFORCE", True, baseline=baseline)
    distribution, value = algorithm.network(b.obs)
    samples = Samples(b.obs, b.action, None, value, b.reward, b.reward - value)
    chances = distribution.logits.softmax(1)
    terms = [
        (b.reward[i] - baseline * value[i]) * math.log(chances[i, b.action[i]]) for i in range(ROWS)
    ]
    assert algorithm.loss(samples)[1]["loss/policy"] == pytest.approx(-np.mean(terms), rel=1e-5)


def test_awr():
    algorithm, b = build("AWR", True, beta=0.5)
    advantage, chances = (
        torch.tensor([-2, -0.5, 0, 1, 1.6, 90]),
        algorithm.policy(b.obs).logits.softmax(1),
    )
    terms = [
        min(math.exp(float(advantage[i]) / 0.5), 20) * math.log(chances[i, b.action[i]])
        for i in range(ROWS)
    ]
    assert algorithm.actor_loss(b.obs, b.action, advantage)[0] == pytest.approx(
        -np.mean(terms), rel=1e-5
    )


@pytest.mark.parametrize("quantiles", [None, 4])
def test_double_dqn_with_masks_and_weights(quantiles):
    algorithm, b = build("DQN", True, double=True, n_quantiles=quantiles)
    b.next_obs["action_mask"] = legal = torch.arange(ROWS)[:, None] % 3 != torch.arange(3)
    q, chooser, target = (
        algorithm.policy(b.obs),
        algorithm.policy(b.next_obs),
        algorithm.target(b.next_obs),
    )
    terms = []
    for i in range(ROWS):
        best = max((a for a in range(3) if legal[i, a]), key=lambda a, i=i: chooser[i, a].mean())
        y, own = b.reward[i] + b.discount[i] * target[i, best], q[i, b.action[i]]
        terms.append(b.weight[i] * (quantile_loss(own, y) if quantiles else huber(y[0] - own[0])))
    assert algorithm.loss(b)[0] == pytest.approx(np.mean(terms), rel=1e-5)


def test_dueling_values_average_to_the_state_value():
    algorithm, b = build("DQN", True, dueling=True)
    first, last = algorithm.policy.head.streams[1]
    torch.testing.assert_close(
        algorithm.policy(b.obs).mean(1), last(first(b.obs["observation"]).relu())
    )


def test_a_noisy_layer_has_factorised_noise_on_its_weights():
    layer, x = NoisyLinear(3, 2), torch.randn(4, 3)
    draw = seeded(torch.randn, 5)
    outer, inner = (draw.sign() * draw.abs().sqrt()).split([2, 3])
    weight = layer.mean.weight + layer.weight_sigma * outer[:, None] * inner
    torch.testing.assert_close(
        seeded(layer, x, 1), x @ weight.t() + layer.mean.bias + layer.bias_sigma * outer
    )


def test_ddpg():
    algorithm, b = build("DDPG", False)
    y = (
        b.reward
        + b.discount
        * algorithm.critic_target(b.next_obs, algorithm.actor_target(b.next_obs)).flatten()
    )
    errors = algorithm.critic(b.obs, b.action).flatten() - y
    assert algorithm.critic_loss(b)[0] == pytest.approx(
        (b.weight * errors**2).mean().item(), rel=1e-5
    )


def test_discrete_sac():
    algorithm, b = build("SAC", True)
    q, target = algorithm.critic(b.obs, None), algorithm.critic_target(b.next_obs, None)
    now, later = (algorithm.policy(obs).logits.softmax(1) for obs in (b.obs, b.next_obs))
    critic = actor = 0
    for i in range(ROWS):
        soft_value = sum(
            p * (min(target[:, i, a]) - 0.3 * math.log(p)) for a, p in enumerate(later[i])
        )
        y = b.reward[i] + b.discount[i] * soft_value
        critic += sum(b.weight[i] * 0.5 * (member[i, b.action[i]] - y) ** 2 for member in q) / ROWS
        actor += sum(p * (0.3 * math.log(p) - min(q[:, i, a])) for a, p in enumerate(now[i])) / ROWS
    assert algorithm.critic_loss(b, 0.3)[0] == pytest.approx(float(critic), rel=1e-5)
    assert algorithm.actor_loss(b, 0.3)[0] == pytest.approx(float(actor), rel=1e-5)


@pytest.mark.parametrize("name", ["REDQ", "DroQ"])
def test_redq_and_droq(name):
    algorithm, b = build(name, False)
    action, log_prob, _ = seeded(algorithm.policy(b.next_obs).support)
    pair = torch.randperm(10)[:2] if name == "REDQ" else [0, 1]
    target = algorithm.critic_target(b.next_obs, action)[pair, :, 0]
    y = b.reward + b.discount * (torch.minimum(*target) - 0.3 * log_prob[:, 0])
    critic = sum(
        (b.weight * (q[:, 0] - y) ** 2).mean() / 2 for q in algorithm.critic(b.obs, b.action)
    )
    assert seeded(algorithm.critic_loss, b, 0.3)[0] == pytest.approx(float(critic), rel=1e-5)
    action, log_prob, _ = seeded(algorithm.policy(b.obs).support)
    actor = 0.3 * log_prob.mean() - algorithm.critic(b.obs, action).mean()
    assert seeded(algorithm.actor_loss, b, 0.3)[0] == pytest.approx(float(actor), rel=1e-5)


def test_an_ensemble_is_separate_networks_with_dropout_before_layer_norm():
    net, x = Ensemble(3, [4, 8, 2], "relu", dropout=0.25, layer_norm=True), torch.randn(5, 4)
    kept = (seeded(torch.rand, 3, 5, 8) >= 0.25) / 0.75
    for i, output in enumerate(seeded(net, x)):
        hidden = torch.layer_norm((x @ net.weights[0][i] + net.biases[0][i]) * kept[i], [8])
        torch.testing.assert_close(output, hidden.relu() @ net.weights[1][i] + net.biases[1][i])


def test_tqc():
    algorithm, b = build("TQC", False, n_quantiles=5, top_quantiles_to_drop_per_net=1)
    action, log_prob, _ = seeded(algorithm.policy(b.next_obs).support)
    atoms, z, total = (
        algorithm.critic_target(b.next_obs, action),
        algorithm.critic(b.obs, b.action),
        0,
    )
    for i in range(ROWS):
        ys = [
            b.reward[i] + b.discount[i] * (atom - 0.3 * log_prob[i, 0])
            for atom in sorted(atoms[:, i].flatten())[:8]
        ]
        total += b.weight[i] * sum(quantile_loss(member[i], ys) for member in z) / (2 * 5 * ROWS)
    assert seeded(algorithm.critic_loss, b, 0.3)[0] == pytest.approx(float(total), rel=1e-5)
    action, log_prob, _ = seeded(algorithm.policy(b.obs).support)
    actor = 0.3 * log_prob.mean() - algorithm.critic(b.obs, action).mean()
    assert seeded(algorithm.actor_loss, b, 0.3)[0] == pytest.approx(float(actor), rel=1e-5)


def test_td7():
    algorithm, b = build("TD7", False)
    algorithm.critic.clip_range.copy_(torch.tensor([-0.05, 0.3]))
    s, later = b.obs["observation"], b.next_obs["observation"]

    def unit(x):
        return x / x.abs().mean(1, keepdim=True)

    def pi(actor, s):
        head = actor.head
        return head.output(head.hidden(torch.cat([unit(head.first[0](s)), z(actor, s)], 1))).tanh()

    def z(actor, s):
        return unit(actor.head.embed[:2](s))

    def q(critic, actor, s, a):
        seen = [critic.embed(torch.cat([z(actor, s), a], 1)), z(actor, s)]
        return [
            rest(torch.cat([unit(first[0](torch.cat([s, a], 1))), *seen], 1))[:, 0]
            for first, rest in zip(critic.firsts, critic.rests, strict=True)
        ]

    old_actor, old_critic = algorithm.actor_target.network, algorithm.critic_target.network
    noise = (0.2 * seeded(torch.randn, ROWS, 2)).clamp(-0.5, 0.5)
    least = torch.minimum(
        *q(old_critic, old_actor, later, (pi(old_actor, later) + noise).clamp(-1, 1))
    )
    assert (least != least.clamp(-0.05, 0.3)).any()
    y = b.reward + b.discount * least.clamp(-0.05, 0.3)
    errors = [one - y for one in q(algorithm.critic, algorithm.actor, s, b.action)]
    expected = sum(b.weight[i] * huber(one[i]) for one in errors for i in range(ROWS)) / ROWS
    loss, logged = seeded(algorithm.critic_loss, b)
    assert loss == pytest.approx(float(expected), rel=1e-5)
    torch.testing.assert_close(logged["td_error"], torch.maximum(*map(abs, errors)))
    torch.testing.assert_close(algorithm.critic.seen_range, torch.stack([y.min(), y.max()]))

    values = q(algorithm.critic, algorithm.actor, s, pi(algorithm.actor, s))
    assert algorithm.actor_loss(b) == pytest.approx(-float(sum(values).mean()) / 2, rel=1e-5)
    w = algorithm.embed_action(torch.cat([algorithm.embed_state(s), b.action], 1))
    expected = (w - algorithm.embed_state(later)).square().mean()
    assert algorithm.embedding_loss(b) == pytest.approx(float(expected), rel=1e-5)


def test_td7_keeps_three_generations_of_its_embeddings():
    algorithm, _ = build("TD7", False)
    algorithm.critic.seen_range.copy_(torch.tensor([-2.0, 3.0]))

    def generations():
        actors = algorithm.actor, algorithm.actor_target.network
        critics = algorithm.critic, algorithm.critic_target.network
        fs = [algorithm.embed_state, *(actor.head.embed for actor in actors)]
        gs = [algorithm.embed_action, *(critic.embed for critic in critics)]
        return [(f[1].bias.tolist(), g[1].bias.tolist()) for f, g in zip(fs, gs, strict=True)]

    live, copied, older = generations()
    assert live != copied != older and algorithm.critic.clip_range.tolist() == [0, 0]
    algorithm.next_generation()
    assert generations() == [live, live, copied] and algorithm.critic.clip_range.tolist() == [-2, 3]


def test_lagrangian_ppo():
    algorithm, b = build("LagrangianPPO", True)
    extras = {"cost_advantage": 7 * b.weight}
    algorithm.multiplier.value.fill_(3)
    samples = Samples(b.obs, b.action, None, None, None, b.reward, extras=extras)
    of_reward, of_cost = ((x - x.mean()) / x.std() for x in (b.reward, b.weight))
    torch.testing.assert_close(algorithm.advantage(samples), (of_reward - 3 * of_cost) / 4)

    multipliers = []
    for cost in (4.5, 300, 3, 0, 0, 0):  # against a limit of 3
        algorithm.multiplier.move(cost, 3, rate=0.05, gain=0.5)
        multipliers.append(algorithm.multiplier.value.item())
    assert multipliers == pytest.approx([0.025 + 0.25, 0.075 + 0.5, 0.075, 0, 0, 0])
    assert algorithm.multiplier.integral == 0


@pytest.mark.parametrize(
    ("name", "discrete"), [p for p in PAIRS if p[0] not in ("PPO", "A2C", "REINFORCE", "PQN")]
)
def test_each_loss_moves_only_its_own_parameters(name, discrete, monkeypatch):
    algorithm, b = build(name, discrete)
    of_policy = [p for p in algorithm.policy.parameters() if p.requires_grad]
    step, moved = trainer.Optimizer.step, []

    def watched(optimizer, loss):
        before = {key: p.clone() for key, p in algorithm.named_parameters()}
        step(optimizer, loss)
        changed = {
            key for key, p in algorithm.named_parameters() if not torch.equal(p, before[key])
        }
        moved.append(
            {
                "critic" if "critic." in key else key.removeprefix("network.").split(".")[0]
                for key in changed
            }
        )
        if moved[-1] == {"critic"}:  # and its target is a constant
            assert not any(
                g is not None for g in torch.autograd.grad(loss, of_policy, allow_unused=True)
            )

    monkeypatch.setattr(trainer.Optimizer, "step", lambda *args: watched(*args))
    if name == "AWR":
        algorithm.update(b.obs, b.reward), algorithm.update(b.obs, b.reward, b.action)
    else:
        algorithm.update(b, **({} if name in ("DQN", "TQC") else {"with_actor": True}))
    expected = {"DQN": ["policy"], **dict.fromkeys(["AWR", "DDPG", "TD3"], ("critic", "policy"))}
    if name == "TD7":
        assert moved == [{"embed_state", "embed_action"}, {"critic"}, {"actor"}]
        return
    assert moved == [{part} for part in expected.get(name, ["critic", "policy", "temperature"])]


@pytest.mark.parametrize("name", ["PPO", "A2C", "REINFORCE"])
def test_the_policy_loss_moves_only_the_policy_and_the_value_loss_only_the_critic(name):
    algorithm, b = build(name, True)
    _, losses = algorithm.loss(Samples(b.obs, b.action, -b.weight, b.reward, b.reward, b.reward))
    for tag, other in (("loss/policy", algorithm.network.critic), ("loss/value", algorithm.policy)):
        assert set(
            torch.autograd.grad(losses[tag], list(other.parameters()), allow_unused=True)
        ) == {None}
