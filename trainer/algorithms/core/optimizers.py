"""From a learner's settings to its optimisers."""

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn, optim

from trainer.algorithms.core.inventory import Inventory
from trainer.config.setting_types import Reference, convert
from trainer.errors import ConfigError
from trainer.networks.base_optimizer import BaseOptimizer, parameter_list
from trainer.networks.optimizer import Optimizer, Rule
from trainer.networks.torch_optimizer import TorchOptimizer, check_option_names

_OUR_OPTIONS = ("rule", "eps", "betas", "weight_decay")


class OptimizerChoice:
    """The two settings of the learner called `owner`, checked."""

    def __init__(
        self, owner: str, kind: Reference | str | None, options: Mapping[str, Any] | None
    ) -> None:
        self._class_setting = f"{owner}.optimizer_class"
        self._options_setting = f"{owner}.optimizer_kwargs"
        self._kind = convert(kind or Optimizer, Reference, self._class_setting)
        self._options = dict(options or {})
        if isinstance(self._kind, functools.partial):
            self._options = self._kind.keywords | self._options
            self._kind = self._kind.func
        self._check_class()
        for name in self._options.keys() & {"lr", "learning_rate"}:
            raise ConfigError(
                f"{self._options_setting} cannot hold '{name}'. Set {owner}.learning_rate.",
                self._options_setting,
            )

    def make(
        self,
        parameters: Iterable[nn.Parameter],
        learning_rate: float | Tensor,
        max_grad_norm: float | None,
        eps: float | None,
        rule: Rule,
        betas: tuple[float, float] | None = None,
    ) -> BaseOptimizer:
        """`eps`, `rule` and `betas` are the algorithm's defaults, which the settings override."""
        parameters = parameter_list(parameters)
        options = self._options
        takes_betas = "betas" in inspect.signature(self._kind).parameters
        if betas and takes_betas and options.get("rule", rule) != "rmsprop":
            options = {"betas": betas} | options
        try:
            if issubclass(self._kind, optim.Optimizer):
                return TorchOptimizer(
                    self._kind, options, parameters, learning_rate, max_grad_norm, eps
                )
            check_option_names("trainer.Optimizer", options, _OUR_OPTIONS)
            defaults = {"rule": rule} if eps is None else {"rule": rule, "eps": eps}
            return self._kind(parameters, learning_rate, max_grad_norm, **defaults | options)
        except ConfigError as error:
            if not self._options:
                raise
            setting = self._options_setting
            raise ConfigError(f"{setting}: {error.message}", setting) from None

    def _check_class(self) -> None:
        kind, setting = self._kind, self._class_setting
        name = getattr(kind, "__name__", repr(kind))
        if not (inspect.isclass(kind) and issubclass(kind, optim.Optimizer | Optimizer)):
            raise ConfigError(
                f"{setting} must be a subclass of torch.optim.Optimizer, such as "
                f"'torch.optim:AdamW', not {name}.",
                setting,
            )
        closure = inspect.signature(kind.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise ConfigError(
                f"{setting} cannot be {name}, which computes the loss several times in a step.",
                setting,
            )
        if issubclass(kind, optim.SparseAdam):
            raise ConfigError(f"{setting} cannot be {name}: the gradients are dense.", setting)


def is_followed(held: Inventory, setting: Any) -> bool:
    """Whether one of torch's optimisers is as `optimizer_class`, or `optimizer_kwargs`, says."""
    optimizers = [x for x in held.objects.values() if isinstance(x, optim.Optimizer)]
    if isinstance(setting, Mapping):
        wanted = {key: tuple(x) if isinstance(x, list) else x for key, x in setting.items()}
        return any(_has_options(optimizer, wanted) for optimizer in optimizers)
    kind = setting.func if isinstance(setting, functools.partial) else setting
    if not inspect.isclass(kind):  # A function may make any.
        return bool(optimizers)
    return any(type(optimizer).__name__ == kind.__name__ for optimizer in optimizers)


def _has_options(optimizer: optim.Optimizer, wanted: Mapping[str, Any]) -> bool:
    """An option that it takes and does not keep in its `defaults` is taken on trust."""
    found = {key: tuple(x) if isinstance(x, list) else x for key, x in optimizer.defaults.items()}
    taken = inspect.signature(type(optimizer)).parameters
    return all(found[key] == x if key in found else key in taken for key, x in wanted.items())


def replace_setting(held: Inventory, name: str, old: Any, new: Any) -> bool:
    """Give `new` to the optimisers whose setting `name` is the object `old`. Says if any was."""
    is_taken = False
    for holder in held.objects.values():
        if isinstance(holder, BaseOptimizer) and getattr(holder, name) is old:
            setattr(holder, name, new)
            is_taken = True
        elif isinstance(holder, optim.Optimizer) and name == "learning_rate":
            for group in holder.param_groups:
                if group.get("lr") is old and "initial_lr" not in group:  # it has no scheduler
                    group["lr"] = new
                    is_taken = True
    return is_taken
