"""What the trainer does for whatever learns: settings, schedules, capture and logging."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NoReturn, dataclass_transform

import numpy as np
import torch
from torch import nn

from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.nests import leaves, map_nest
from trainer.algorithms.core.clock import Clock
from trainer.config.setting_types import (
    FIXED,
    SCHEDULABLE,
    Count,
    checked,
    has_mark,
)
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError, RunError
from trainer.networks.policy import Policy
from trainer.storage.metrics import Means
from trainer.system.seeds import SAMPLING, derive_seed

Metrics = dict[str, Any]
Sizes = Annotated[Sequence[Count], FIXED]
_INFERENCE_ROWS = 512


@dataclasses.dataclass
class Setup:
    """What the trainer tells an algorithm about its run."""

    spec: EnvSpec
    n_envs: int = 1
    normalize_observations: bool = False
    seed: int = 0
    accelerator: Accelerator = dataclasses.field(default_factory=Accelerator)
    folder: Path = Path()
    with_env: Callable[..., Any] | None = None
    clock: Clock = dataclasses.field(default_factory=Clock)
    means: Means = dataclasses.field(default_factory=Means)
    behaviour: Policy | None = None  # what collected the latest rollout, if not the policy itself
    info_keys: tuple[str, ...] = ()  # the entries of each step's `info` that are stored


def _prepare_defaults(cls: type) -> None:
    """A dataclass would pass over a subclass's bare `gamma = 0.9`, and it refuses a list."""
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.name in vars(cls):
            cls.__annotations__ = {field.name: field.type} | inspect.get_annotations(cls)
    for name, annotation in inspect.get_annotations(cls).items():
        if isinstance(default := vars(cls).get(name), list) and "ClassVar" not in str(annotation):
            setattr(cls, name, tuple(default))


@dataclass_transform(kw_only_default=True, eq_default=False)
class Learner(nn.Module):
    """The base of algorithms and of curiosity bonuses.

    A subclass's annotated attributes become checked keyword arguments, which gin can bind.
    `update` takes and returns tensors. The trainer captures it, logs the scalars that it returns,
    and counts each call as a gradient step. State is found by attribute and saved.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]
    chosen_by: ClassVar[str]  # the setting that an error points to, if it is about no other
    setup: Setup

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" not in vars(cls):
            _prepare_defaults(cls)
            dataclasses.dataclass(cls, kw_only=True, eq=False, repr=False)
            cls.__init__ = checked(cls.__init__, cls.__name__)  # type: ignore[method-assign]

    def build(self) -> None:
        """Make the networks and optimisers."""
        raise NotImplementedError

    def update(self, *args: Any, **kwargs: Any) -> Metrics:
        """One gradient step, with no `.item()` and no branch on a tensor's value."""
        raise NotImplementedError

    @property
    def depends_on_length(self) -> bool:
        """Whether anything in it follows the share of the run that is done."""
        return any(
            getattr(schedule, "steps", None) is None for schedule in self._schedules.values()
        )

    def infer(self, method: Callable[..., Any], *data: Any) -> Any:
        """`method` of tensors, captured and without gradients, over any number of rows."""
        if method not in self._inferences:
            self._inferences[method] = self._capture(torch.no_grad()(method), method.__name__)
        count = len(leaves(data)[0])
        size = min(_INFERENCE_ROWS, 1 << (count - 1).bit_length())  # so that few graphs serve
        parts = []
        for start in range(0, count, size):
            rows = slice(start, start + size)
            if start + size > count:
                rows = np.arange(start, start + size).clip(max=count - 1)  # type: ignore[assignment]
            parts.append(self._inferences[method](*map_nest(lambda x, r=rows: x[r], data)))  # type: ignore[misc]
        joined = (np.concatenate(same)[:count] for same in zip(*map(leaves, parts), strict=True))
        return map_nest(lambda _: next(joined), parts[0])

    def refuse(self, reason: str, setting: str | None = None) -> NoReturn:
        name = type(self).__name__
        raise ConfigError(f"{name} {reason}.", f"{name}.{setting}" if setting else self.chosen_by)

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.spec, self.n_envs = self.setup.spec, self.setup.n_envs
        self.rng = np.random.default_rng(derive_seed(self.setup.seed, SAMPLING))
        self.captured: list[Captured] = []
        self._inferences: dict[Any, Captured] = {}
        self._schedules = {
            name: value
            for name, annotation in self._annotations().items()
            if has_mark(annotation, SCHEDULABLE) and callable(value := getattr(self, name))
        }
        with torch.device(self.setup.accelerator.device):
            for name in self._schedules:  # as tensors, their changes reach a captured update
                setattr(self, name, torch.zeros(()))
            self.set_schedules(self.setup.clock)
            self.build()
        self.eval()
        self._update = self._capture(self._in_training(self.update), "update")
        self.update = self._counted_update  # type: ignore[method-assign]

    def _annotations(self) -> dict[str, Any]:
        """Of the settings. A field's is text under `from __future__ import annotations`."""
        checked_as = inspect.signature(type(self).__init__).parameters
        return {
            field.name: checked_as[field.name].annotation
            if isinstance(field.type, str) and field.name in checked_as
            else field.type
            for field in dataclasses.fields(self)
        }

    def set_schedules(self, clock: Clock) -> dict[str, float]:
        values = {k: float(f(clock.steps, clock.total_steps)) for k, f in self._schedules.items()}
        for name, value in values.items():
            getattr(self, name).fill_(value)
        return values

    def _capture(self, fn: Callable[..., Any], name: str) -> Captured:
        self.captured.append(Captured(fn, f"{type(self).__name__}.{name}", self.setup.accelerator))
        return self.captured[-1]

    def _in_training(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Dropout and batch norm are in training mode during updates, and only then."""

        @contextlib.contextmanager
        def training() -> Iterator[None]:
            self.train()
            try:
                yield
            finally:
                self.eval()

        return training()(fn)

    def _counted_update(self, *args: Any, **kwargs: Any) -> Metrics:
        metrics = self._update(*args, **kwargs) or {}
        clock, means = self.setup.clock, self.setup.means
        clock.gradient_steps += 1
        for tag, value in metrics.items():
            if type(value) is float:
                if not math.isfinite(value):
                    where = f", at environment step {clock.env_steps:,}" * (not clock.offline)
                    raise RunError(
                        f"{tag} became {value} in gradient step {clock.gradient_steps:,}{where}. "
                        "Observations and rewards were finite, so it arose in the update. Try a "
                        "lower learning_rate, or normalisation."
                    )
                means.add(tag, value)
        return metrics
