"""From raw observation leaves to the float tensors that encoders take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from trainer.accelerate.devices import default_device, to_device
from trainer.envs.spaces import Leaf
from trainer.envs.spec import EnvSpec, Obs
from trainer.errors import ConfigError, suggestion

MIN_IMAGE_SIDE = 36  # the least that the Nature network can take
NORMALIZED_LIMIT = 10.0
_MAX_ONE_HOT = 1_000_000


def image_order(leaf: Leaf, stacked: bool) -> tuple[int, ...] | None:
    """An image's axes in the order channels (up to two), height, width. None for other leaves."""
    shape = leaf.shape
    if leaf.kind != "box" or not 2 <= len(shape) <= 4 or not leaf.size or leaf.low.min() != 0:
        return None
    order: tuple[int, ...] = tuple(range(len(shape)))
    if len(shape) - stacked >= 3 and shape[-1] <= shape[-3]:
        order = (*order[:-3], order[-1], order[-3], order[-2])
    is_large = min(shape[axis] for axis in order[-2:]) >= MIN_IMAGE_SIDE
    top = leaf.high.max()
    is_bytes = leaf.dtype == np.uint8 and top == 255
    return order if is_bytes or (is_large and top in (1, 255)) else None


def encoder_space(leaf: Leaf, stacked: bool) -> spaces.Space:
    """A leaf's space as an encoder sees it. Any image is [channel, height, width] in uint8."""
    if not (order := image_order(leaf, stacked)):
        return leaf.space
    *channels, height, width = (leaf.shape[axis] for axis in order)
    return spaces.Box(0, 255, (int(np.prod(channels)), height, width), np.uint8)


class Normalizer(nn.Module):
    """The mean and scale of each Box leaf that is not an image. The trainer keeps them current."""

    def __init__(self, spec: EnvSpec, enabled: bool) -> None:
        super().__init__()
        boxes = [leaf for leaf in spec.observations + spec.states if leaf.kind == "box" and enabled]
        self.leaves = [leaf for leaf in boxes if image_order(leaf, spec.stacked) is None]
        self._numbers = {leaf.name: number for number, leaf in enumerate(self.leaves)}
        for number, leaf in enumerate(self.leaves):
            self.register_buffer(f"mean{number}", torch.zeros(leaf.shape))
            self.register_buffer(f"scale{number}", torch.ones(leaf.shape))

    def statistics(self, name: str) -> tuple[Tensor, Tensor]:
        """The mean and the scale of the leaf called `name`."""
        number = self._numbers[name]
        return getattr(self, f"mean{number}"), getattr(self, f"scale{number}")

    def forward(self, name: str, x: Tensor) -> Tensor:
        if name not in self._numbers:
            return x
        mean, scale = self.statistics(name)
        return ((x - mean) * scale).clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)


class _LeafReader(nn.Module):
    """Turns one raw leaf into floats."""

    source: Tensor  # for each one-hot output, the entry that it reads
    options: Tensor  # and the value that it stands for

    def __init__(self, leaf: Leaf, stacked: bool) -> None:
        super().__init__()
        self.leaf = leaf
        self.space = encoder_space(leaf, stacked)
        self._order = image_order(leaf, stacked)
        self._name = leaf.name
        self._size = int(leaf.size)
        self._shape = tuple(self.space.shape or ())
        self._pixel_scale = 1 / float(leaf.high.max()) if self._order else 1.0
        self._one_hot = leaf.kind == "discrete" and not isinstance(leaf.space, spaces.MultiBinary)
        if self._one_hot:
            if sum(leaf.counts) > _MAX_ONE_HOT:
                raise ConfigError(
                    f"{leaf.name} has {sum(leaf.counts):,} discrete values, and one-hot encoding "
                    f"takes at most {_MAX_ONE_HOT:,}. Declare it as a Box, or split it up."
                )
            entries = zip(leaf.low.ravel().tolist(), leaf.counts, strict=True)
            options = [low + option for low, count in entries for option in range(count)]
            source = np.repeat(np.arange(leaf.size), leaf.counts).tolist()
            self.register_buffer("options", torch.tensor(options), persistent=False)
            self.register_buffer("source", torch.tensor(source), persistent=False)

    def forward(self, x: Tensor, normalizer: Normalizer) -> Tensor:
        if self._order:
            x = x.permute(0, *(axis + 1 for axis in self._order)).reshape(-1, *self._shape)
            return x.float() * self._pixel_scale
        if self._one_hot:
            entries = x.reshape(-1, self._size).long()
            entries = entries.index_select(1, self.source) if self._size > 1 else entries
            return (entries == self.options).float()
        return normalizer(self._name, x.float())


class Reader(nn.Module):
    """The part before an encoder, which makes its input and describes that by `space`.

    That is one tensor, or for a Dict or Tuple a dict of them by dotted path. Images are
    [batch, channel, height, width] in [0, 1], and discrete values are one-hot.
    `convolves_planes` is the run's convention for the encoder that follows. A reader `of_state`
    reads a game's state in place of the observation.
    """

    def __init__(
        self,
        spec: EnvSpec,
        normalizer: Normalizer,
        keys: Sequence[Any] | None,
        convolves_planes: bool = True,
        of_state: bool = False,
    ) -> None:
        super().__init__()
        self.convolves_planes = convolves_planes
        self.normalizer = normalizer
        self.team_size = 1 if of_state else spec.team_size
        leaves = spec.states if of_state else _chosen(spec.observations, keys)
        self.names = [leaf.name for leaf in leaves]
        self.readers = nn.ModuleList(_LeafReader(leaf, spec.stacked) for leaf in leaves)
        self._keys = [name.partition(".")[2] for name in self.names]
        parts: list[Any] = [reader.space for reader in self.readers]
        self._is_nested = bool(leaves[0].path)
        self.space = (
            spaces.Dict(list(zip(self._keys, parts, strict=True))) if self._is_nested else parts[0]
        )

    def forward(self, obs: Obs) -> Tensor | dict[str, Tensor]:
        pairs = zip(self.readers, self.names, strict=True)
        parts = [read(obs[name], self.normalizer) for read, name in pairs]
        return dict(zip(self._keys, parts, strict=True)) if self._is_nested else parts[0]

    def example(self) -> Obs:
        """A batch of two valid observations."""
        leaves: list[Any] = [reader.leaf for reader in self.readers]
        values = {leaf.name: np.clip(0, leaf.low, leaf.high).astype(leaf.dtype) for leaf in leaves}
        device = default_device()
        return {name: to_device(np.stack([value, value]), device) for name, value in values.items()}


def _chosen(leaves: list[Leaf], keys: Sequence[Any] | None) -> list[Leaf]:
    """The leaves that are, or lie inside, the parts that `keys` name."""
    if keys is None:
        return leaves
    known = {path for leaf in leaves for path in _paths_to(leaf)}
    wanted = [str(key) for key in keys] or [""]
    for key in wanted:
        if key not in known:
            hint = suggestion(key, known) or " Keys choose among the parts of a Dict or Tuple."
            raise ConfigError(f"actor_keys or critic_keys: the observation has no '{key}'.{hint}")
    return [leaf for leaf in leaves if _paths_to(leaf).intersection(wanted)]


def _paths_to(leaf: Leaf) -> set[str]:
    """The dotted paths of a leaf and of each part that it lies in."""
    return {".".join(map(str, leaf.path[: n + 1])) for n in range(len(leaf.path))}
