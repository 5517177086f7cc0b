"""Encoders: built from a space, they map what `Reader` gives to [batch, features]."""

import contextvars
from collections.abc import Callable
from typing import Any

import gin
import torch
from gymnasium import spaces
from torch import Tensor, nn

from trainer.accelerate.devices import on_default_device
from trainer.config.setting_types import Count, checked
from trainer.envs.spec import AGENT, EnvSpec, Obs
from trainer.errors import ConfigError
from trainer.networks.distributions import one_hot
from trainer.networks.observations import MIN_IMAGE_SIDE, Reader
from trainer.networks.planes import Planes, has_byte_planes, is_board, is_image, planes_of

_MAX_FEATURE_MAP = 16 * 16
_BOARD_FEATURES = 128
_MOTION_GAIN = 16

# `Conventions.convolves_planes`, while `Features` builds an encoder. It travels this way so that it
# also reaches one of ours inside a user's, which is built from a space alone.
_CONVOLVES_PLANES = contextvars.ContextVar("convolves_planes", default=True)


def _parts(space: Any) -> list[Any]:
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]


def _is_large(shape: tuple[int, ...]) -> bool:
    return min(shape[1:]) >= MIN_IMAGE_SIDE


def has_large_images(space: spaces.Space, convolves_planes: bool = True) -> bool:
    """Whether the default encoder would run the Nature network on any part."""
    found = _planes_by_part(space, convolves_planes, is_asked_for=False)
    return any(planes is not None and _is_large(planes.shape) for planes in found)


def _planes_by_part(space: Any, convolves_planes: bool, is_asked_for: bool) -> list[Planes | None]:
    """For each part, its planes if it is to be convolved.

    A network that `is_asked_for` takes every image. Where there is neither image nor board, it
    takes tables and grids of codes.
    """
    parts = _parts(space)
    if not convolves_planes:
        found = [Planes(x.shape, (0, 1, 2)) if has_byte_planes(x) else None for x in parts]
        return [
            x if x is not None and (is_asked_for or _is_large(x.shape)) else None for x in found
        ]

    def is_wanted(part: Any) -> bool:
        if not is_image(part):
            return is_board(part)
        # A small image of one channel may be any table of bytes, such as a console's memory.
        return is_asked_for or _is_large(part.shape) or (part.shape[0] > 1 and is_board(part))

    takes_anything = is_asked_for and not any(map(is_wanted, parts))
    return [planes_of(part) if takes_anything or is_wanted(part) else None for part in parts]


class _Joined(nn.Module):
    """An encoder that joins all parts, after those with planes have passed a network each.

    `make_network` is given the shape (channels, height, width).
    """

    def __init__(
        self, space: Any, make_network: Callable[[Any], nn.Module], is_asked_for: bool = True
    ) -> None:
        super().__init__()
        self.parts = nn.ModuleList()
        for planes in _planes_by_part(space, _CONVOLVES_PLANES.get(), is_asked_for):
            if planes is None:
                self.parts.append(nn.Identity())
            elif planes.is_in_order:
                self.parts.append(make_network(planes.shape))
            else:
                self.parts.append(nn.Sequential(planes, make_network(planes.shape)))

    def forward(self, x: Any) -> Tensor:
        inputs = x.values() if isinstance(x, dict) else [x]
        outputs = [part(item) for part, item in zip(self.parts, inputs, strict=True)]
        flat = [item.flatten(1) if item.ndim > 1 else item[:, None] for item in outputs]
        return torch.cat(flat, 1) if len(flat) > 1 else flat[0]


class _Convolutions(nn.Sequential):
    """`layers`, then halving layers until the feature map is small, then one dense layer."""

    def __init__(self, layers: list[nn.Module], shape: tuple[int, ...], features: int) -> None:
        with torch.no_grad():
            x = nn.Sequential(*layers)(torch.zeros(1, *shape))
            while x.shape[2] * x.shape[3] > _MAX_FEATURE_MAP:
                layers += [nn.Conv2d(x.shape[1], x.shape[1], 3, 2, 1), nn.ReLU()]
                x = layers[-2](x)
        super().__init__(*layers, nn.Flatten(), nn.Linear(x.numel(), features), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # torch's kernels train faster on this layout
            x = x.contiguous(memory_format=torch.channels_last)
        return super().forward(x)


def _nature(shape: tuple[int, ...], features: int) -> nn.Module:
    if _is_large(shape):
        sizes = [(shape[0], 32, 8, 4, 0), (32, 64, 4, 2, 0), (64, 64, 3, 1, 0)]
    else:
        sizes = [(shape[0], 16, 3, 1, 1), (16, 32, 3, 1, 1)]
    layers: list[nn.Module] = []
    for inputs, outputs, kernel, stride, padding in sizes:
        layers += [nn.Conv2d(inputs, outputs, kernel, stride, padding), nn.ReLU()]
    return _Convolutions(layers, shape, features)


class DefaultEncoder(_Joined):
    """The Nature network for planes of at least 36×36, and a small one for a board's.

    Everything else is only flattened.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        def network(shape: tuple[int, ...]) -> nn.Module:
            return _nature(shape, 512 if _is_large(shape) else _BOARD_FEATURES)

        super().__init__(observation_space, network, is_asked_for=False)


@gin.configurable(module="trainer", denylist=["observation_space"])
class NatureCNN(_Joined):
    """An encoder with the convolutional network of Mnih et al. (2015) for each image or board.

    Each gives `features_dim` features, and other parts are flattened. Those under 36×36 get two
    3×3 layers in place of the paper's three.
    """

    @checked
    def __init__(self, observation_space: spaces.Space, features_dim: Count = 512) -> None:
        super().__init__(observation_space, lambda shape: _nature(shape, features_dim))
        self.arguments = {"features_dim": features_dim}


class _Motion(nn.Module):
    """Replaces all frames of a stack but the newest by the change to the next one, magnified."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([_MOTION_GAIN * (x[:, 1:] - x[:, :-1]), x[:, -1:]], 1)


@gin.configurable(module="trainer", denylist=["observation_space"])
class MotionCNN(_Joined):
    """`NatureCNN` for stacks of grey frames, which sees the newest and the changes between them.

    Small things that move then stand out from the background before anything is learned.
    """

    @checked
    def __init__(self, observation_space: spaces.Space, features_dim: Count = 512) -> None:
        def network(shape: tuple[int, ...]) -> nn.Module:
            return nn.Sequential(_Motion(), _nature(shape, features_dim))

        super().__init__(observation_space, network)
        self.arguments = {"features_dim": features_dim}


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first = nn.Conv2d(channels, channels, 3, padding=1)
        second = nn.Conv2d(channels, channels, 3, padding=1)
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


@gin.configurable(module="trainer", denylist=["observation_space"])
class ImpalaCNN(_Joined):
    """An encoder with the residual network of Espeholt et al. (2018) for each image or board.

    Each gives `features_dim` features, and other parts are flattened.
    """

    @checked
    def __init__(self, observation_space: spaces.Space, features_dim: Count = 256) -> None:
        def network(shape: tuple[int, ...]) -> nn.Module:
            layers: list[nn.Module] = []
            for before, after in ((shape[0], 16), (16, 32), (32, 32)):
                layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
                layers += [_Residual(after), _Residual(after)]
            return _Convolutions([*layers, nn.ReLU()], shape, features_dim)

        super().__init__(observation_space, network)
        self.arguments = {"features_dim": features_dim}


class _OneConvolution(nn.Module):
    def __init__(self, shape: tuple[int, ...], filters: int) -> None:
        super().__init__()
        channels, height, width = shape
        self.convolution = nn.Conv2d(channels, filters, (min(height, 3), min(width, 3)))
        self.norm = nn.LayerNorm(filters)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.convolution(x).permute(0, 2, 3, 1)).relu()


@gin.configurable(module="trainer", denylist=["observation_space"])
class SmallCNN(_Joined):
    """An encoder with one 3×3 convolution for each small board, such as MinAtar's.

    Its `filters` outputs are normalised in each cell, rectified and flattened, as in PQN's paper.
    """

    @checked
    def __init__(self, observation_space: spaces.Space, filters: Count = 16) -> None:
        super().__init__(observation_space, lambda shape: _OneConvolution(shape, filters))
        self.arguments = {"filters": filters}


BUILT_IN: dict[str, Any] = {
    cls.__name__: cls for cls in (DefaultEncoder, NatureCNN, MotionCNN, ImpalaCNN, SmallCNN)
}


class Features(nn.Module):
    """A reader and an encoder, which together turn raw observations into [batch, size].

    In a team, the agent's number follows the encoder's output, one-hot.
    """

    def __init__(self, reader: Reader, encoder: Callable[[Any], nn.Module] | None) -> None:
        super().__init__()
        self.reader = reader
        token = _CONVOLVES_PLANES.set(reader.convolves_planes)
        try:
            self.encoder = (encoder or DefaultEncoder)(reader.space)
        finally:
            _CONVOLVES_PLANES.reset(token)
        if not isinstance(self.encoder, nn.Module):
            raise ConfigError(
                "An encoder is a class or function that makes a torch module from a space."
            )
        on_default_device(self.encoder).eval()
        with torch.no_grad():
            example = self.encoder(reader(reader.example()))
        if not isinstance(example, Tensor) or example.ndim != 2 or len(example) != 2:
            found = tuple(example.shape) if isinstance(example, Tensor) else type(example).__name__
            raise ConfigError(
                f"{type(self.encoder).__name__} must return [batch, features]. For a batch of 2 it "
                f"returned {found}."
            )
        self._numbered = reader.team_size if reader.team_size > 1 else 0
        self.size = example.shape[1] + self._numbered

    @property
    def is_only_flattened(self) -> bool:
        """Whether the encoder is one of ours, and has found nothing to convolve."""
        is_ours = type(self.encoder) in BUILT_IN.values()
        return is_ours and not any(isinstance(x, nn.Conv2d) for x in self.encoder.modules())

    def forward(self, obs: Obs) -> Tensor:
        x = self.encoder(self.reader(obs))
        return torch.cat([x, one_hot(obs[AGENT], self._numbered)], 1) if self._numbered else x


class FeaturesWithState(Features):
    """A critic's features in a game: those of the agent's own observation, then of the state."""

    def __init__(
        self, reader: Reader, encoder: Callable[[Any], nn.Module] | None, spec: EnvSpec
    ) -> None:
        super().__init__(reader, encoder)
        state = Reader(spec, reader.normalizer, None, reader.convolves_planes, of_state=True)
        self.of_state = Features(state, None)
        self.size += self.of_state.size

    def forward(self, obs: Obs) -> Tensor:
        return torch.cat([super().forward(obs), self.of_state(obs)], 1)
