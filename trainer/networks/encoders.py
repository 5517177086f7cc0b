"""Encoders: built from a space, they map what `Reader` gives to [batch, features]."""

from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from trainer.config.setting_types import Count, checked
from trainer.envs.spec import Obs
from trainer.errors import ConfigError
from trainer.networks.observations import MIN_IMAGE_SIDE, Reader

_MAX_FEATURE_MAP = 16 * 16


def _is_image(space: Any) -> bool:
    return len(space.shape) == 3 and space.dtype == np.uint8 and isinstance(space, spaces.Box)


def _parts(space: Any) -> list[Any]:
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]


def _is_large(shape: tuple[int, ...]) -> bool:
    return min(shape[1:]) >= MIN_IMAGE_SIDE


def has_large_images(space: spaces.Space) -> bool:
    """Whether the default encoder would run a convolutional network on any part."""
    return any(_is_image(part) and _is_large(part.shape) for part in _parts(space))


class _Joined(nn.Module):
    """An encoder that joins all parts, after each image has passed any network made for it."""

    def __init__(self, space: Any, for_image: Callable[[Any], nn.Module | None]) -> None:
        super().__init__()
        networks = (for_image(part.shape) if _is_image(part) else None for part in _parts(space))
        self.parts = nn.ModuleList(network or nn.Identity() for network in networks)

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
    """The Nature network for images of at least 36×36. Everything else is only flattened."""

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(
            observation_space, lambda shape: _nature(shape, 512) if _is_large(shape) else None
        )


@gin.configurable(module="trainer", denylist=["observation_space"])
class NatureCNN(_Joined):
    """An encoder with the convolutional network of Mnih et al. (2015) for each image.

    Each image gives `features_dim` features, and other parts are flattened. Images under 36×36 get
    two 3×3 layers in place of the paper's three.
    """

    @checked
    def __init__(self, observation_space: spaces.Space, features_dim: Count = 512) -> None:
        super().__init__(observation_space, lambda shape: _nature(shape, features_dim))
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
    """An encoder with the residual network of Espeholt et al. (2018) for each image.

    Each image gives `features_dim` features, and other parts are flattened.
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


BUILT_IN: dict[str, Any] = {cls.__name__: cls for cls in (DefaultEncoder, NatureCNN, ImpalaCNN)}


class Features(nn.Module):
    """A reader and an encoder, which together turn raw observations into [batch, size]."""

    def __init__(self, reader: Reader, encoder: Callable[[Any], nn.Module] | None) -> None:
        super().__init__()
        self.reader = reader
        self.encoder = (encoder or DefaultEncoder)(reader.space)
        if not isinstance(self.encoder, nn.Module):
            raise ConfigError(
                "An encoder is a class or function that makes a torch module from a space."
            )
        self.encoder.eval()
        with torch.no_grad():
            example = self(reader.example())
        if not isinstance(example, Tensor) or example.ndim != 2 or len(example) != 2:
            found = tuple(example.shape) if isinstance(example, Tensor) else type(example).__name__
            raise ConfigError(
                f"{type(self.encoder).__name__} must return [batch, features]. For a batch of 2 it "
                f"returned {found}."
            )
        self.size = example.shape[1]

    def forward(self, obs: Obs) -> Tensor:
        return self.encoder(self.reader(obs))
