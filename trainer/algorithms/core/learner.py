"""What the trainer does for whatever learns: settings, schedules, capture and logging."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeVar, dataclass_transform

import gin
import numpy as np
import torch
from absl import logging
from torch import Tensor, nn

from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.devices import on_default_device
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.observer import Observer
from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.inventory import LONGEST_SEARCHED, Inventory
from trainer.algorithms.core.optimizers import OptimizerChoice, is_followed, replace_setting
from trainer.algorithms.core.untrained import UntrainedWatch
from trainer.config.setting_types import (
    FIXED,
    SCHEDULABLE,
    Count,
    Reference,
    Scheduled,
    checked,
    has_mark,
)
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError, RunError
from trainer.experience.samplers import Batches
from trainer.networks.base_optimizer import BaseOptimizer
from trainer.networks.conventions import Conventions
from trainer.networks.optimizer import Rule
from trainer.networks.policy import Policy
from trainer.storage.metrics import Means
from trainer.system.seeds import SAMPLING, derive_seed

Metrics = dict[str, Any]  # by tag: tensors inside `update`, and numbers or arrays outside
Sizes = Annotated[Sequence[Count], FIXED]  # the widths of a network's hidden layers

_INFERENCE_ROWS, _SHORT_INFERENCE_ROWS, _SHORT_ROW_BYTES = 512, 2048, 128
OPTIMIZER_SETTINGS = ("optimizer_class", "optimizer_kwargs")


@dataclasses.dataclass
class Setup:
    """What a learner is built with: the environment's spaces, and what it shares with its run."""

    # The run saves what it must of these.
    not_saved = ("accelerator", "clock", "means", "behaviour", "conventions")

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
    conventions: Conventions = dataclasses.field(default_factory=Conventions)


_Class = TypeVar("_Class", bound=type)


def configurable(without: Sequence[str] = ()) -> Callable[[_Class], _Class]:
    """A class decorator that lets gin name an algorithm or a bonus, and bind its settings.

    It is `gin.configurable`, without `setup` and the inherited settings in `without`. Ours are
    registered under `trainer`, and any other, such as a copy of one, under its own module.
    """
    if inspect.isclass(without):
        raise TypeError(f"Write @trainer.configurable() above {without.__name__}, with brackets.")

    def register(cls: _Class) -> _Class:
        module = "trainer" if cls.__module__.startswith("trainer.") else None
        return gin.configurable(module=module, denylist=["setup", *without])(cls)

    return register


class _DictDefault(dict):
    """A dict that a dataclass accepts as a default. Each learner gets a copy."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def _prepare_defaults(cls: type) -> None:
    """Prepare a class for `dataclass`, which skips a bare `gamma = 0.9` and refuses a list."""
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.name in vars(cls):
            cls.__annotations__ = {field.name: field.type} | inspect.get_annotations(cls)
    for name, annotation in inspect.get_annotations(cls).items():
        default = vars(cls).get(name)
        if "ClassVar" in str(annotation):
            continue
        if isinstance(default, list):
            setattr(cls, name, tuple(default))
        elif isinstance(default, dict):
            setattr(cls, name, _DictDefault(default))


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Learner(nn.Module):
    """The base of algorithms and of curiosity bonuses.

    A subclass's annotated attributes become checked keyword arguments, which gin can bind.
    `update` takes and returns tensors. The trainer captures it, logs the scalars that it returns,
    and counts each call as a gradient step. State is found by attribute and saved, except for the
    attributes that a class lists in `not_saved`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]
    chosen_by: ClassVar[str]  # the setting that an error points to, if it is about no other
    _read_by_build: ClassVar[frozenset[str]] = frozenset()  # our settings that only it reads
    not_saved: ClassVar[Sequence[str]] = (
        "setup",
        "captured",
        "_inferences",
        "_update",
        "_untrained",
        "_warned_of",
    )

    # What `make_optimizer` uses where the settings say nothing. None is the optimiser's own eps.
    default_eps: float | None = None
    default_rule: Rule = "adam"

    # `Algorithm` and `Curiosity` both have these settings.
    setup: Setup
    learning_rate: Scheduled
    optimizer_class: Reference | None
    optimizer_kwargs: dict | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("trainer."):
            declared = inspect.get_annotations(cls)
            fixed = {name for name, kind in declared.items() if has_mark(kind, FIXED)}
            cls._read_by_build |= fixed - {"gamma"}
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

    def update_each(self, batches: Iterable[Any], until: str | None = None) -> bool:
        """Call `update` on each batch. Stop, and return True, once its result `until` is true.

        It is that plain loop, but for `minibatches` it runs in machine code where it can.
        """
        for batch in batches:
            if self.update(batch).get(until or ""):
                return True
            if isinstance(batches, Batches) and self._update_alike(batches, until):
                return True
        return False

    def make_optimizer(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float | Tensor | None = None,
        max_grad_norm: float | Literal["own"] | None = "own",
        eps: float | None = None,
        betas: tuple[float, float] | None = None,
    ) -> BaseOptimizer:
        """An optimiser with `step(loss)`, as `optimizer_class` and `optimizer_kwargs` choose it.

        What is left out is the learner's own: its `learning_rate`, its `max_grad_norm` if it has
        one, and its `default_eps`. `optimizer_kwargs` overrides `eps` and `betas`.
        """
        if max_grad_norm == "own":
            max_grad_norm = getattr(self, "max_grad_norm", None)
        choice = OptimizerChoice(type(self).__name__, self.optimizer_class, self.optimizer_kwargs)
        self._has_chosen_optimizer = True
        return choice.make(
            parameters,
            self.learning_rate if learning_rate is None else learning_rate,
            max_grad_norm,
            self.default_eps if eps is None else eps,
            self.default_rule,
            betas,
        )

    @property
    def depends_on_length(self) -> bool:
        """Whether anything in it follows the share of the run that is done."""
        return any(
            getattr(schedule, "steps", None) is None for schedule in self._schedules.values()
        )

    def infer(self, method: Callable[..., Any], *data: Any) -> Any:
        """Call a method of tensors, captured and without gradients, on any number of rows."""
        if method not in self._inferences:
            self._inferences[method] = self._capture(torch.no_grad()(method), method.__name__)
        count = len(leaves(data)[0])
        arrays = (leaf for leaf in leaves(data) if isinstance(leaf, np.ndarray | Tensor))
        are_short = sum(leaf.nbytes for leaf in arrays) <= _SHORT_ROW_BYTES * count
        most = _SHORT_INFERENCE_ROWS if are_short else _INFERENCE_ROWS
        size = min(most, 1 << (count - 1).bit_length())  # so that few graphs serve
        parts = []
        for start in range(0, count, size):
            rows: slice | np.ndarray = slice(start, start + size)
            if start + size > count:  # The last row fills up the last part.
                rows = np.arange(start, start + size).clip(max=count - 1)
            parts.append(
                self._inferences[method](*map_nest(functools.partial(_rows_of, rows), data))
            )
        joined = (np.concatenate(same)[:count] for same in zip(*map(leaves, parts), strict=True))
        return map_nest(lambda _: next(joined), parts[0])

    def refuse(self, reason: str, setting: str | None = None) -> NoReturn:
        """Raise a ConfigError that reads "<class> <reason>.", and points to `setting`."""
        name = type(self).__name__
        raise ConfigError(f"{name} {reason}.", f"{name}.{setting}" if setting else self.chosen_by)

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        for name, value in list(vars(self).items()):
            if isinstance(value, _DictDefault):
                setattr(self, name, dict(value))
        self.spec = self.setup.spec
        self.n_envs = self.setup.n_envs
        self._has_chosen_optimizer = False
        self._warned_of: set[str] = set()  # settings that were assigned too late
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
            on_default_device(self)  # with any buffers that it has registered
        self._require_optimizer_settings_used()
        self.eval()
        self._untrained = UntrainedWatch(self)
        self._update = self._capture(self._in_training(self.update), "update")
        self.update = self._counted_update  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that is assigned after `build` takes effect, or a warning names it.

        What `build` assigns goes to the run's device, wherever it was made.
        """
        if name in ("learning_rate", "max_grad_norm") and self._is_built():
            self._pass_to_optimizers(name, value)
        elif name in self._read_by_build and self._is_built() and value != getattr(self, name):
            self._warn_of_assignment(name, "it shapes what has been built. Set it for a new run")
        elif not self._is_built() and isinstance(value, nn.Module | Tensor):
            value = on_default_device(value)
        super().__setattr__(name, value)

    def _is_built(self) -> bool:
        return hasattr(self, "_untrained")

    def _pass_to_optimizers(self, name: str, value: Any) -> None:
        """Give a new `learning_rate` or `max_grad_norm` to the optimisers made with the old one."""
        old = getattr(self, name, None)
        if value is old:
            return
        if name in self._schedules:
            self.refuse(f"has a schedule for its {name}, so it cannot be assigned", name)
        if callable(value):
            self.refuse(f"takes a schedule for its {name} only when it is built", name)
        if Observer.current is not None and Observer.current.is_on:
            Observer.current.refuse(f"it assigns to `self.{name}` (do that in `prepare`)")
        is_taken = replace_setting(Inventory(self, LONGEST_SEARCHED), name, old, value)
        if not is_taken and name == "learning_rate" and value != old:
            self._warn_of_assignment(name, "each optimiser has a scheduler, or a rate of its own")

    def _warn_of_assignment(self, name: str, reason: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            owner = type(self).__name__
            logging.warning("Assigning %s.%s may have no effect: %s.", owner, name, reason)

    def _require_optimizer_settings_used(self) -> None:
        """Refuse `optimizer_class` and `optimizer_kwargs` where `build` has passed over them."""
        if self._has_chosen_optimizer:
            return
        for name in OPTIMIZER_SETTINGS:
            is_redefined = sum(name in vars(cls) for cls in type(self).__mro__) > 1
            if not getattr(self, name) or is_redefined:
                continue
            if not is_followed(Inventory(self, LONGEST_SEARCHED), getattr(self, name)):
                self.refuse(
                    f"has an {name}, but its `build` does not use it. Make the optimisers with "
                    "`self.make_optimizer(parameters)`",
                    name,
                )

    def _annotations(self) -> dict[str, Any]:
        """The settings' types. A field's is text under `from __future__ import annotations`."""
        checked_as = inspect.signature(type(self).__init__).parameters
        return {
            field.name: checked_as[field.name].annotation
            if isinstance(field.type, str) and field.name in checked_as
            else field.type
            for field in dataclasses.fields(self)
        }

    def set_schedules(self, clock: Clock) -> dict[str, float]:
        """Give each scheduled setting its value for this moment, and return the values."""
        values = {}
        for name, schedule in self._schedules.items():
            values[name] = float(schedule(clock.steps, clock.total_steps))
            getattr(self, name).fill_(values[name])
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
        clock = self.setup.clock
        means = self.setup.means
        self._untrained.before_update(clock.epoch, self._update.replays)
        metrics = self._update(*args, **kwargs)
        clock.gradient_steps += 1
        if metrics is None:
            return {}
        if not isinstance(metrics, dict):
            self.refuse("must return a dict from `update`, such as {'loss/q': loss}, or nothing")
        for tag, value in metrics.items():
            if type(value) is not float:
                if tag == "td_error" or not _is_one_number(value):
                    continue
                value = float(np.asarray(value).item())
            if not math.isfinite(value):
                raise RunError(_not_finite(tag, value, clock))
            means.add(tag, value)
        return metrics

    def _update_alike(self, batches: Batches, until: str | None) -> bool:
        """Repeat the latest update on the batches like its own, as far as that needs no Python."""
        if not batches.alike or self.update != self._counted_update:
            return False
        variant = self._update.replayable()
        if variant is None or variant.loop is None or not variant.loop.can_stop_at(until):
            return False
        while calls := min(batches.alike, variant.loop.most_calls, variant.unchecked_calls):
            data = [leaf for leaf in leaves(batches.take(calls)) if isinstance(leaf, np.ndarray)]
            made, results = variant.loop(data, calls, until)
            self._update.count(variant, made)
            self._untrained.count(made)
            self._log_updates(made, results)
            if until in results and results[until][-1]:
                return True
        return False

    def _log_updates(self, count: int, results: dict[str, np.ndarray]) -> None:
        """Count and log several updates, given what they returned as [update, ...]."""
        clock = self.setup.clock
        numbers = {
            tag: values.ravel()
            for tag, values in results.items()
            if _is_one_number(values[0]) and (tag != "td_error" or values.ndim == 1)
        }
        table = np.array(list(numbers.values()), float).reshape(len(numbers), count)
        if not np.isfinite(table).all():
            update, row = np.argwhere(~np.isfinite(table.T))[0].tolist()
            clock.gradient_steps += update + 1
            raise RunError(_not_finite(list(numbers)[row], table[row, update], clock))
        clock.gradient_steps += count
        for tag, values in zip(numbers, table, strict=True):
            self.setup.means.add_all(tag, values)


def _is_one_number(value: Any) -> bool:
    """Whether it is an int, or NumPy's number or array of one. A flag is not."""
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "iuf"
    return type(value) is int


def _rows_of(rows: slice | np.ndarray, leaf: Any) -> Any:
    return leaf[rows] if isinstance(leaf, np.ndarray | Tensor) else leaf


def _not_finite(tag: str, value: float, clock: Clock) -> str:
    when = f"gradient step {clock.gradient_steps:,}"
    if not clock.offline:
        when += f", at environment step {clock.env_steps:,}"
    return (
        f"{tag} became {value} in {when}. Observations and rewards were finite, so it arose in "
        "the update. Try a lower learning_rate, or normalisation."
    )
