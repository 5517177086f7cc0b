"""What every algorithm is, and all that the trainer does for one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, dataclass_transform

import numpy as np
import torch
from torch import nn

from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.nests import leaves, map_nest
from trainer.envs.spec import EnvSpec
from trainer.experience.ring import Experience
from trainer.networks.encoders import Features, has_large_images
from trainer.networks.layers import Activation
from trainer.networks.memory import MEMORY
from trainer.networks.observations import Reader, image_order
from trainer.networks.policy import Policy
from trainer.run.errors import ConfigError, RunError
from trainer.run.metrics import Means
from trainer.run.seeds import SAMPLING, derive_seed
from trainer.run.settings import (
    FIXED,
    SCHEDULABLE,
    Count,
    Fraction,
    Reference,
    Scheduled,
    checked,
    has_mark,
)

Metrics = dict[str, Any]
Sizes = Annotated[Sequence[Count], FIXED]
_INFERENCE_ROWS = 512


@dataclasses.dataclass
class Clock:
    """Totals so far. `total_steps` is where the run will end."""

    total_steps: int = 1
    epoch: int = 0
    env_steps: int = 0
    gradient_steps: int = 0
    offline: bool = False

    @property
    def steps(self) -> int:
        """What the run's length is counted in."""
        return self.gradient_steps if self.offline else self.env_steps

    @property
    def progress(self) -> float:
        return self.steps / self.total_steps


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


@dataclass_transform(kw_only_default=True, eq_default=False)
class _Settings(nn.Module):
    """Annotated class attributes become checked keyword arguments, which gin can bind."""

    policy: Policy  # `build` makes it; declared here, it is no setting

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" not in vars(cls):
            dataclasses.dataclass(cls, kw_only=True, eq=False, repr=False)
            cls.__init__ = checked(cls.__init__, cls.__name__)  # type: ignore[method-assign]


class Algorithm(_Settings):
    """Subclasses define `build`, `learn` and `update`.

    `update` takes and returns tensors. The trainer captures it, logs the scalars that it returns,
    and counts each call as a gradient step. State is found by attribute and saved.
    """

    setup: Setup = dataclasses.field(kw_only=False)
    gamma: Annotated[Fraction, FIXED] = 0.99
    learning_rate: Scheduled = 3e-4
    hidden_sizes: Sizes = (64, 64)
    critic_hidden_sizes: Sizes | None = None
    activation: Annotated[Activation, FIXED] = "tanh"
    encoder: Annotated[Reference | None, FIXED] = None
    share_encoder: Annotated[bool | None, FIXED] = None  # None: where there are images
    actor_keys: Annotated[Sequence[str | int] | None, FIXED] = None
    critic_keys: Annotated[Sequence[str | int] | None, FIXED] = None

    def build(self) -> None:
        """Make `self.policy`, and any critics, targets and optimisers."""
        raise NotImplementedError

    def learn(self, experience: Experience, clock: Clock) -> Metrics | None:
        """Called after each `cycle_steps` of collecting: the Python loops around `update`."""
        raise NotImplementedError

    def update(self, *args: Any, **kwargs: Any) -> Metrics:
        """One gradient step, with no `.item()` and no branch on a tensor's value."""
        raise NotImplementedError

    @property
    def cycle_steps(self) -> int:
        """Vector steps between calls of `learn`."""
        raise NotImplementedError

    @property
    def random_steps(self) -> int:
        """Environment steps of uniformly random actions at the start."""
        return 0

    @property
    def depends_on_length(self) -> bool:
        """Whether anything in it follows the share of the run that is done."""
        return any(
            getattr(schedule, "steps", None) is None for schedule in self._schedules.values()
        )

    def make_experience(self) -> Experience:
        return self._experience(self.cycle_steps)

    def prepare(self, clock: Clock) -> None:
        """Called before each cycle of collecting, to set exploration."""

    def make_policy(
        self, head: str, memory: tuple[str, int] | None = None, **options: Any
    ) -> Policy:
        sizes = options.pop("hidden_sizes", self.hidden_sizes)
        normalize, keys = self.setup.normalize_observations, self.actor_keys
        return Policy(
            self.spec, head, options, sizes, self.activation, normalize, keys, memory, self.encoder
        )

    def critic_features(self, actor_trains_shared: bool = False) -> Features:
        """The critic's encoder: the policy's if they share one, which the critic then trains."""
        reader = Reader(self.spec, self.policy.normalizer, self.critic_keys)
        same_input = reader.names == self.policy.features.reader.names
        if self.share_encoder and not same_input:
            self.refuse("cannot share an encoder between different actor_keys and critic_keys")
        if self.share_encoder or (
            self.share_encoder is None and same_input and has_large_images(reader.space)
        ):
            self.policy.trains_encoder = actor_trains_shared
            return self.policy.features
        return Features(reader, self.encoder)

    @property
    def critic_sizes(self) -> Sequence[int]:
        return self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes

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
        raise ConfigError(
            f"{name} {reason}.", f"{name}.{setting}" if setting else "train_rl.algorithm"
        )

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.spec, self.n_envs = self.setup.spec, self.setup.n_envs
        self.rng = np.random.default_rng(derive_seed(self.setup.seed, SAMPLING))
        self.captured: list[Captured] = []
        self._inferences: dict[Any, Captured] = {}
        self._schedules = {
            field.name: value
            for field in dataclasses.fields(self)
            if has_mark(field.type, SCHEDULABLE) and callable(value := getattr(self, field.name))
        }
        with torch.device(self.setup.accelerator.device):
            for name in self._schedules:  # as tensors, their changes reach a captured update
                setattr(self, name, torch.zeros(()))
            self.set_schedules(self.setup.clock)
            self.build()
        self.eval()
        self._update = self._capture(self._in_training(self.update), "update")
        self.update = self._counted_update  # type: ignore[method-assign]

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
        metrics, clock, means = (
            self._update(*args, **kwargs) or {},
            self.setup.clock,
            self.setup.means,
        )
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

    def _experience(self, steps: int, on_disk: bool = False) -> Experience:
        spec, layout = self.spec, self.spec.observation_layout()
        if memory := self.policy.memory:
            layout[MEMORY] = (memory.state_size,), np.dtype(np.float32)
        stacked = [
            leaf.name for leaf in spec.observations if spec.stacked and image_order(leaf, True)
        ]
        action, folder = self.policy.head.packed.layout, self.setup.folder if on_disk else None
        try:
            return Experience(layout, action, self.n_envs, steps, stacked, folder)
        except ConfigError as error:
            name = type(self).__name__
            size = "buffer_size" if hasattr(self, "buffer_size") else "n_steps"
            disk = f", or map it to disk with {name}.storage = 'disk'"
            advice = f"Lower {name}.{size}" + disk * (getattr(self, "storage", "") == "memory")
            raise ConfigError(f"{error.message} {advice}.", f"{name}.{size}") from None
