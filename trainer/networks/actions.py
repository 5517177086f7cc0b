"""The three forms that a network's action takes, their way to the packed one, and back."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor, nn

from trainer.envs.spec import EnvSpec
from trainer.networks.conventions import ActionUnits
from trainer.networks.distributions import masked, random_choice

MAX_JOINT_ACTIONS = 4096
_OPEN_REACH = 14.6
_UNBOUNDED = 1e30  # Gymnasium's environments often write "no limit" as the largest float
NO_REAL_LIMIT = 1e9  # from which on a bound says nothing of the size of a good action


def is_continuous(spec: EnvSpec) -> bool:
    """Whether every entry of an action comes from a Box."""
    return not spec.choices


def is_enumerable(spec: EnvSpec) -> bool:
    """Whether actions are discrete, and few enough for a network to have an output for each."""
    all_discrete = all(leaf.kind == "discrete" for leaf in spec.actions)
    return spec.is_discrete or (all_discrete and math.prod(spec.choices) <= MAX_JOINT_ACTIONS)


def box_limits(spec: EnvSpec) -> list[tuple[float, float]]:
    """The least and the greatest value of each Box entry of an action."""
    return [
        (float(low), float(high))
        for leaf in spec.actions
        if leaf.kind == "box"
        for low, high in zip(leaf.low.flat, leaf.high.flat, strict=True)
    ]


def choose_units(spec: EnvSpec, log_std: float = 0.0) -> ActionUnits:
    """The units in which a Gaussian that starts at 0, with this log deviation, spans each range."""
    units = [_centre_and_unit(low, high, log_std) for low, high in box_limits(spec)]
    return units if any(pair != [0.0, 1.0] for pair in units) else []


def _centre_and_unit(low: float, high: float, log_std: float) -> list[float]:
    """The middle and half of a range, unless 0 and 1 serve, as they do for the standard tasks."""
    holds_zero = low <= 0 <= high
    if high - low >= NO_REAL_LIMIT:
        if holds_zero:
            return [0.0, 1.0]
        nearest = low if low > 0 else high
        unit = max(abs(nearest) / 2, 1.0)
        return [nearest + math.copysign(unit, nearest), unit]
    middle, half = low / 2 + high / 2, high / 2 - low / 2
    if not half or (holds_zero and half >= 0.25 and max(-low, high) <= 4):
        return [0.0, 1.0]
    if log_std and math.log(0.1) <= log_std - math.log(half) <= math.log(2):
        # The user has fitted the deviation to this range, so it keeps its meaning.
        return [0.0 if holds_zero else middle, 1.0]
    return [middle, half]


class ActionForm(nn.Module):
    """The form in which a head gives actions, and the ring stores them. Calling it packs one."""

    layout: tuple[tuple[int, ...], np.dtype]  # the shape and dtype of one action
    can_draw = False  # whether it has `random`

    def inverse(self, packed: np.ndarray) -> np.ndarray:
        """Packed actions, such as a dataset's, in this form."""
        raise NotImplementedError

    def random(self, n: int, mask: Tensor | None) -> Tensor:
        """`n` actions, drawn uniformly from the legal ones."""
        raise NotImplementedError

    def legal(self, mask: Tensor | None) -> Tensor | None:
        """The environment's mask, with one flag for each option that the head chooses among."""
        return mask


class Clipped(ActionForm):
    """The packed action itself, which only has to be brought inside its limits."""

    low: Tensor
    high: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.layout = spec.action_layout()
        self._has_box = spec.action_size > len(spec.choices)
        lows = [leaf.low if leaf.kind == "box" else np.zeros(leaf.size) for leaf in spec.actions]
        highs = [leaf.high if leaf.kind == "box" else leaf.counts for leaf in spec.actions]
        for name, bounds in (("low", lows), ("high", highs)):
            joined = np.concatenate([np.ravel(bound).astype(np.float64) for bound in bounds])
            self.register_buffer(
                name, torch.tensor(joined.tolist(), dtype=torch.float32), persistent=False
            )

    def forward(self, action: Tensor) -> Tensor:
        return action.clamp(self.low, self.high) if self._has_box else action

    def inverse(self, packed: np.ndarray) -> np.ndarray:
        return packed


class Scaled(Clipped):
    """Box actions in [−1, 1]. A side with no limit is stretched by a logarithm."""

    can_draw = True

    centre: Tensor
    reach: Tensor
    open_below: Tensor
    open_above: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__(spec)
        below, above = self.low < -_UNBOUNDED, self.high > _UNBOUNDED
        low, high = self.low.masked_fill(below, 0), self.high.masked_fill(above, 0)
        closed = ~below & ~above
        self._is_open = not closed.all()
        for name, value in {
            "centre": torch.where(closed, low / 2 + high / 2, low + high),
            "reach": (high / 2 - low / 2) * closed,
            "open_below": below.float(),
            "open_above": above.float(),
        }.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        packed = self.centre + self.reach * action
        if self._is_open:  # which reaches about ±14
            half = action.clamp(-1 + 1e-6, 1 - 1e-6) / 2
            packed = packed + self.open_below * (0.5 + half).log()
            packed = packed - self.open_above * (0.5 - half).log()
        return super().forward(packed)

    def inverse(self, packed: np.ndarray) -> np.ndarray:
        """Packed actions in [−1, 1], with NaN where one is beyond the reach of an open side."""
        centre, reach = (x.cpu().numpy().astype(np.float64) for x in (self.centre, self.reach))
        below, above = (x.cpu().numpy() > 0 for x in (self.open_below, self.open_above))
        x = packed - centre
        action = x / np.where(reach > 0, reach, np.inf)
        if self._is_open:
            half_open = 2 * np.exp(-np.abs(x)) - 1
            action = np.select(
                [below & above, below, above], [np.tanh(x / 2), half_open, -half_open], action
            )
            action = np.where((below | above) & (np.abs(x) > _OPEN_REACH), np.nan, action)
        return action.clip(-1, 1).astype(np.float32)

    def random(self, n: int, mask: Tensor | None) -> Tensor:
        return 2 * torch.rand(n, len(self.low), device=self.low.device) - 1


class Enumerated(ActionForm):
    """An index into all combinations of an action's discrete entries."""

    can_draw = True

    table: Tensor  # [combination, entry]
    flags: Tensor  # for each entry of each combination, its place in a mask

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.layout = (), np.dtype(np.int64)
        self.count = math.prod(spec.choices)
        self._is_index = spec.is_discrete
        self._choices = spec.choices
        table = torch.tensor(list(itertools.product(*map(range, spec.choices))))
        offsets = torch.tensor(np.cumsum([0, *spec.choices[:-1]]))
        self.register_buffer("table", table.float(), persistent=False)
        self.register_buffer("flags", (table + offsets).flatten(), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        return action if self._is_index else self.table.index_select(0, action)

    def inverse(self, packed: np.ndarray) -> np.ndarray:
        if self._is_index:
            return packed
        return np.ravel_multi_index(tuple(packed.astype(np.int64).T), self._choices)

    def legal(self, mask: Tensor | None) -> Tensor | None:
        if mask is None or self._is_index:
            return mask
        return mask.index_select(1, self.flags).unflatten(1, (self.count, -1)).all(2)

    def random(self, n: int, mask: Tensor | None) -> Tensor:
        return random_choice(masked(self.table.new_zeros(n, self.count), self.legal(mask)))
