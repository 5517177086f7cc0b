"""Networks and idioms of RL research, each as a function that builds one whole update.

An update takes no arguments, reads a fixed batch, and returns its loss.
"""

import copy
import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn

from trainer.networks.optimizer import Optimizer

Update = Callable[[], Tensor]
IDIOMS: dict[str, Callable[[], Update]] = {}


def idiom(build: Callable[[], Update]) -> Callable[[], Update]:
    IDIOMS[build.__name__] = build
    return build


def mlp(*sizes: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [x for a, b in itertools.pairwise(sizes) for x in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def descending(loss: Update, *modules: nn.Module) -> Update:
    """An update that takes one step of Adam, with clipping, down `loss`."""
    optimizer = Optimizer(nn.ModuleList(modules).parameters(), 1e-4, max_grad_norm=10)

    def update() -> Tensor:
        value = loss()
        optimizer.step(value)
        return value.detach()

    return update


def regression(network: nn.Module, x: Tensor) -> Update:
    with torch.no_grad():
        target = torch.randn_like(network(x))
    return descending(lambda: F.mse_loss(network(x), target), network)


def images(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def q_learning(network: nn.Module, obs: Tensor, actions: int) -> Update:
    """Double DQN's update. Observations in bytes are scaled to [0, 1]."""
    target, following = copy.deepcopy(network), obs.flip(0)
    action, reward = torch.randint(actions, (len(obs), 1)), torch.randn(len(obs), 1)

    def scaled(x: Tensor) -> Tensor:
        return x / 255 if x.dtype == torch.uint8 else x

    def loss() -> Tensor:
        with torch.no_grad():
            best = network(scaled(following)).argmax(1, keepdim=True)
            goal = reward + 0.99 * target(scaled(following)).gather(1, best)
        return F.smooth_l1_loss(network(scaled(obs)).gather(1, action), goal)

    return descending(loss, network)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


@idiom
def narrow_mlp() -> Update:
    return q_learning(mlp(8, 64, 64, 4), torch.randn(64, 8), 4)


@idiom
def wide_mlp() -> Update:
    return regression(mlp(128, 1024, 1024, 1024, 8), torch.randn(256, 128))


@idiom
def large_batch() -> Update:
    return regression(mlp(60, 256, 256, 12, activation=nn.ELU), torch.randn(8192, 60))


@idiom
def wide_and_large() -> Update:
    """Nearly all of it is large products, at which torch is at its best."""
    return regression(mlp(128, 1024, 1024, 1024, 8), torch.randn(2048, 128))


@idiom
def residual_gelu() -> Update:
    blocks = (Residual(nn.LayerNorm(128), mlp(128, 512, 128, activation=nn.GELU)) for _ in range(3))
    return regression(nn.Sequential(nn.Linear(24, 128), *blocks), torch.randn(256, 24))


@idiom
def mlp_batch_norm() -> Update:
    hidden = [(nn.Linear(n, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU()) for n in (24, 512)]
    network = nn.Sequential(*itertools.chain(*hidden), nn.Linear(512, 1))
    return regression(network, torch.randn(512, 24))


@idiom
def critic_ensemble() -> Update:
    shapes = [(10, 24, 256), (10, 256, 256), (10, 256, 1)]
    weights = nn.ParameterList(torch.randn(shape) / shape[1] ** 0.5 for shape in shapes)
    x, target = torch.randn(256, 24), torch.randn(256, 1)

    def loss() -> Tensor:
        hidden = F.dropout((x @ weights[0]).relu(), 0.01)
        return ((hidden @ weights[1]).relu() @ weights[2] - target).square().mean()

    return descending(loss, weights)


@idiom
def nature_cnn() -> Update:
    convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
    network = nn.Sequential(*layers, nn.Flatten(), mlp(3136, 512, 6))
    return q_learning(network, images(32, 4, 84, 84), 6)


@idiom
def conv_batch_norm() -> Update:
    first = nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    second = nn.Conv2d(32, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    network = nn.Sequential(*first, *second, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(288, 4))
    return q_learning(network, images(32, 3, 48, 48), 4)


@idiom
def impala() -> Update:
    def block(n: int) -> nn.Module:
        return Residual(nn.ReLU(), nn.Conv2d(n, n, 3, 1, 1), nn.ReLU(), nn.Conv2d(n, n, 3, 1, 1))

    stages = (
        nn.Sequential(nn.Conv2d(a, b, 3, 1, 1), nn.MaxPool2d(3, 2, 1), block(b), block(b))
        for a, b in itertools.pairwise([3, 16, 32, 32])
    )
    network = nn.Sequential(*stages, nn.ReLU(), nn.Flatten(), mlp(2048, 256, 15))
    return regression(network, torch.rand(32, 3, 64, 64))


@idiom
def random_shifts() -> Update:
    """DrQ's augmentation, before its encoder."""
    layers = [x for n in (9, 32) for x in (nn.Conv2d(n, 32, 3, 1 + (n == 9)), nn.ReLU())]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 21 * 21, 50), nn.LayerNorm(50))
    obs, target = images(32, 9, 48, 48), torch.randn(32, 50)

    def loss() -> Tensor:
        wide = F.pad(obs / 255, (4, 4, 4, 4), mode="replicate")
        rows, columns = torch.randint(9, (2, 32, 1)) + torch.arange(48)
        batch = torch.arange(32)[:, None, None]
        shifted = wide[batch, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
        return F.mse_loss(network(shifted).tanh(), target)

    return descending(loss, network)


@idiom
def autoencoder() -> Update:
    """A world model's: group norm on the way down, and transposed convolutions on the way up."""
    down = [
        (nn.Conv2d(a, b, 4, 2, 1), nn.GroupNorm(4, b), nn.SiLU()) for a, b in ((3, 32), (32, 64))
    ]
    up = nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.SiLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1)
    return regression(nn.Sequential(*itertools.chain(*down), *up), torch.rand(32, 3, 32, 32))


@idiom
def temporal_conv() -> Update:
    layers = [(nn.Conv1d(64, 64, 3, dilation=gap), nn.Mish()) for gap in (1, 2, 4)]
    return regression(nn.Sequential(*itertools.chain(*layers)), torch.randn(32, 64, 48))


def _recurrent(core: nn.Module) -> Update:
    head, x, target = nn.Linear(128, 4), torch.randn(32, 16, 32), torch.randn(32, 16, 4)
    return descending(lambda: F.mse_loss(head(core(x)[0]), target), core, head)


@idiom
def lstm() -> Update:
    return _recurrent(nn.LSTM(32, 128))


@idiom
def gru() -> Update:
    return _recurrent(nn.GRU(32, 128))


@idiom
def lstm_cell_with_resets() -> Update:
    cell, x, goes_on = nn.LSTMCell(32, 128), torch.randn(32, 16, 32), torch.rand(32, 16, 1) > 0.1

    def loss() -> Tensor:
        hidden = memory = torch.zeros(16, 128)
        outputs = []
        for step, keep in zip(x, goes_on, strict=True):
            hidden, memory = cell(step, (hidden * keep, memory * keep))
            outputs.append(hidden)
        return (torch.stack(outputs) - 0.5).square().mean()

    return descending(loss, cell)


@idiom
def transformer() -> Update:
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    embedding, head = nn.Embedding(100, 128), nn.Linear(128, 100)
    tokens, mask = torch.randint(100, (16, 33)), nn.Transformer.generate_square_subsequent_mask(32)

    def loss() -> Tensor:
        logits = head(body(embedding(tokens[:, :-1]), mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    return descending(loss, embedding, body, head)


@idiom
def embeddings() -> Update:
    network = nn.Sequential(nn.Embedding(20_000, 32), nn.Flatten(), mlp(49 * 32, 128, 7))
    return q_learning(network, torch.randint(20_000, (128, 49)), 7)


@idiom
def graph_network() -> Update:
    message, node = mlp(64, 64, 32), mlp(64, 64, 1)
    x, (source, sink) = torch.randn(512, 32), torch.randint(512, (2, 4096))

    def loss() -> Tensor:
        hidden = x
        for _ in range(2):
            messages = message(torch.cat([hidden[source], hidden[sink]], 1))
            hidden = torch.zeros_like(x).index_add(0, sink, messages).tanh()
        return node(torch.cat([x, hidden], 1)).square().mean()

    return descending(loss, message, node)


@idiom
def count_table() -> Update:
    network, counts = mlp(8, 64, 1), torch.zeros(2**22)
    x, projection = torch.randn(64, 8), torch.randn(8, 22)

    def loss() -> Tensor:
        code = ((x @ projection > 0) * 2 ** torch.arange(22)).sum(1)
        counts.index_add_(0, code, torch.ones(64))
        return F.mse_loss(network(x)[:, 0], counts[code].rsqrt())

    return descending(loss, network)


@idiom
def episodic_memory() -> Update:
    """Keys go into a ring, and the nearest of them give a bonus."""
    network, keys, cursor = mlp(16, 128, 32), torch.randn(8192, 32), torch.tensor(0)
    x = torch.randn(32, 16)

    def loss() -> Tensor:
        key = network(x)
        with torch.no_grad():
            nearest = (key @ keys.t()).topk(10).indices
            neighbours = keys[nearest]
            keys[(cursor + torch.arange(32)) % len(keys)] = F.normalize(key)
            cursor.add_(32)
        return (key[:, None] - neighbours).square().mean()

    return descending(loss, network)


@idiom
def c51_projection() -> Update:
    network, atoms = mlp(8, 128, 128, 4 * 51), torch.linspace(-10, 10, 51)
    obs, following = torch.randn(2, 128, 8)
    action, reward, rows = torch.randint(4, (128,)), torch.randn(128, 1), torch.arange(128)

    def loss() -> Tensor:
        with torch.no_grad():
            chances = network(following).view(128, 4, 51).softmax(2)
            chances = chances[rows, (chances * atoms).sum(2).argmax(1)]
            place = ((reward + 0.99 * atoms).clamp(-10, 10) + 10) / 0.4
            below = place.floor().clamp(max=49)
            target = torch.zeros(128, 51)
            target.scatter_add_(1, below.long(), chances * (below + 1 - place))
            target.scatter_add_(1, below.long() + 1, chances * (place - below))
        return F.cross_entropy(network(obs).view(128, 4, 51)[rows, action], target)

    return descending(loss, network)


@idiom
def iqn_cosines() -> Update:
    body, embedding, head = mlp(8, 128, 128), nn.Linear(64, 128), mlp(128, 128, 4)
    obs, action, target = torch.randn(64, 8), torch.randint(4, (64, 1, 1)), torch.randn(64, 1, 32)

    def loss() -> Tensor:
        tau = torch.rand(64, 32, 1)
        cosines = (tau * torch.arange(64) * math.pi).cos()
        quantiles = head(body(obs)[:, None] * embedding(cosines).relu())
        error = target - quantiles.gather(2, action.expand(64, 32, 1))
        huber = torch.where(error.abs() < 1, 0.5 * error**2, error.abs() - 0.5)
        return ((tau - (error < 0).float()).abs() * huber).mean()

    return descending(loss, body, embedding, head)


@idiom
def sorted_quantiles() -> Update:
    network, x = mlp(24, 256, 125), torch.randn(256, 24)

    def loss() -> Tensor:
        quantiles = network(x)
        kept = quantiles.detach().roll(1, 0).sort(1).values[:, :115]
        return (kept[:, None] - quantiles[:, :25, None]).abs().mean()

    return descending(loss, network)


@idiom
def gradient_penalty() -> Update:
    critic, (real, fake) = mlp(24, 256, 256, 1, activation=nn.Tanh), torch.randn(2, 256, 24)

    def loss() -> Tensor:
        mixed = real.lerp(fake, torch.rand(256, 1)).requires_grad_()
        [slope] = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return critic(fake).mean() - critic(real).mean() + 10 * penalty

    return descending(loss, critic)


@idiom
def spectral_norm() -> Update:
    network = mlp(24, 256, 256, 256, 1)
    for layer in network[2], network[4]:
        nn.utils.parametrizations.spectral_norm(layer)
    return regression(network, torch.randn(256, 24))


@idiom
def long_rollout() -> Update:
    """A planner's rollout of a learned model, without gradients."""
    model, value = mlp(64, 256, 64), mlp(64, 64, 1)

    def loss() -> Tensor:
        with torch.no_grad():
            start = state = torch.randn(1024, 64)
            for _ in range(100):
                state = model(state).tanh()
        return F.mse_loss(value(start), state.mean(1, keepdim=True))

    return descending(loss, value)


@idiom
def vtrace_loop() -> Update:
    """Returns written step by step into a buffer, and a categorical policy's loss."""
    network, obs = mlp(16, 64, 7, activation=nn.Tanh), torch.randn(65, 32, 16)
    action, reward = torch.randint(6, (64, 32)), torch.randn(64, 32)

    def loss() -> Tensor:
        output = network(obs)
        policy, value = distributions.Categorical(logits=output[:-1, :, :6]), output[..., 6]
        log_prob = policy.log_prob(action)
        with torch.no_grad():
            ratio = (log_prob.exp() * 6).clamp(max=1)
            errors, gain = ratio * (reward + 0.99 * value[1:] - value[:-1]), torch.zeros(65, 32)
            for t in reversed(range(64)):
                gain[t] = errors[t] + 0.99 * ratio[t] * gain[t + 1]
        value_loss = F.mse_loss(value, gain + value.detach())
        return value_loss - (log_prob * gain[:-1]).mean() - 0.01 * policy.entropy().mean()

    return descending(loss, network)


@idiom
def beta_policy() -> Update:
    network, obs, action = mlp(17, 64, 64, 12), torch.randn(256, 17), torch.rand(256, 6)
    advantage = torch.randn(256, 1)

    def loss() -> Tensor:
        alpha, beta = (F.softplus(network(obs)) + 1).chunk(2, 1)
        policy = distributions.Beta(alpha, beta)
        return -(policy.log_prob(action) * advantage + 0.01 * policy.entropy()).mean()

    return descending(loss, network)


@idiom
def contrastive() -> Update:
    encoder, (anchor, positive) = mlp(32, 256, 64), torch.randn(2, 1024, 32)

    def loss() -> Tensor:
        logits = F.normalize(encoder(anchor)) @ F.normalize(encoder(positive)).t() / 0.1
        return F.cross_entropy(logits, torch.arange(1024))

    return descending(loss, encoder)


@idiom
def board_resnet() -> Update:
    """AlphaZero's tower: many channels on a small board."""

    def layer() -> nn.Module:
        return nn.Sequential(nn.Conv2d(128, 128, 3, 1, 1, bias=False), nn.BatchNorm2d(128))

    blocks = (x for _ in range(2) for x in (Residual(layer(), nn.ReLU(), layer()), nn.ReLU()))
    network = nn.Sequential(nn.Conv2d(12, 128, 3, 1, 1), *blocks, nn.Conv2d(128, 2, 1))
    return regression(network, torch.randn(32, 12, 8, 8))


@idiom
def wide_lstm() -> Update:
    core, x = nn.LSTM(256, 512), torch.randn(24, 32, 256)
    return descending(lambda: (core(x)[0] - 0.5).square().mean(), core)
