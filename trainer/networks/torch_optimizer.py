"""An optimiser from `torch.optim`, behind the same `step(loss)` as ours."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from trainer.errors import ConfigError, suggestion
from trainer.networks.base_optimizer import BaseOptimizer, parameter_list
from trainer.networks.layers import is_stack_of_matrices

MakeTorchOptimizer = Callable[..., optim.Optimizer]

_MUON = (optim.Muon,) if hasattr(optim, "Muon") else ()  # from torch 2.9
# For these, a state of zeros is the same as none, so even a first step can be taken back.
_START_FROM_ZEROS = (optim.Adam, optim.AdamW, optim.RAdam, optim.RMSprop, optim.SGD, *_MUON)


class TorchOptimizer(BaseOptimizer):
    """Runs `backward`, `clip_grad_norm_` and the `step` of torch's optimisers, in `optimizers`.

    There is one, of the class `kind`. Muon takes only matrices, so beside it an AdamW with the
    same rate and weight decay trains the other parameters.
    """

    def __init__(
        self,
        kind: type[optim.Optimizer],
        options: Mapping[str, Any],
        parameters: Iterable[nn.Parameter],
        learning_rate: float | Tensor,
        max_grad_norm: float | None = None,
        eps: float | None = None,
    ) -> None:
        """`options` are the keyword arguments of `kind`. `eps` is used if they have none."""
        super().__init__(parameter_list(parameters), learning_rate, max_grad_norm)
        # For Muon, each of an ensemble's stacks of weights, with a view of each member's matrix.
        self._stacks: list[tuple[Tensor, list[Tensor]]] = []
        if issubclass(kind, _MUON):
            self.optimizers = self._muon_and_adamw(kind, dict(options), eps)
        else:
            self.optimizers = [_make(kind, self.trained, learning_rate, options, eps)]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "learning_rate":
            for optimizer in vars(self).get("optimizers", ()):
                for group in optimizer.param_groups:
                    group["lr"] = value

    def _muon_and_adamw(
        self, muon: MakeTorchOptimizer, options: dict[str, Any], eps: float | None
    ) -> list[optim.Optimizer]:
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for parameter in self.trained:
            if is_stack_of_matrices(parameter):
                members = [matrix.t() for matrix in parameter.detach()]  # as nn.Linear's are
                self._stacks.append((parameter, members))
                matrices += members
            elif parameter.ndim == 2:
                matrices.append(parameter)
            else:
                others.append(parameter)

        usual_decay = inspect.signature(optim.Muon).parameters["weight_decay"].default
        for_adamw = {"weight_decay": options.get("weight_decay", usual_decay)}
        if "betas" in options:
            for_adamw["betas"] = options.pop("betas")
        optimizers = []
        if matrices:
            optimizers.append(_make(muon, matrices, self.learning_rate, options, None))
        if others:
            optimizers.append(_make(optim.AdamW, others, self.learning_rate, for_adamw, eps))
        return optimizers

    def _descend(self, loss: Tensor, when: Tensor | bool) -> None:
        if isinstance(when, Tensor) and all(map(_can_take_back, self.optimizers)):
            self._step_or_take_back(loss, when.bool())
        elif when:
            self._step(loss)

    def _step(self, loss: Tensor) -> None:
        unfrozen = [parameter for parameter in self.trained if parameter.requires_grad]
        self._clear_gradients()
        loss.backward(inputs=unfrozen, retain_graph=True)
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(unfrozen, self.max_grad_norm)
        for stack, members in self._stacks:
            if stack.grad is not None:
                for member, gradient in zip(members, stack.grad, strict=True):
                    member.grad = gradient.t()
        for optimizer in self.optimizers:
            optimizer.step()
        self._clear_gradients()

    def _step_or_take_back(self, loss: Tensor, when: Tensor) -> None:
        """Take the step, and then put the old values back unless `when` holds."""
        before = {tensor: tensor.detach().clone() for tensor in self._moving_tensors()}
        self._step(loss)
        with torch.no_grad():
            for tensor in self._moving_tensors():
                old = before[tensor] if tensor in before else torch.zeros_like(tensor)
                tensor.copy_(torch.where(when.to(tensor.device), tensor, old))

    def _moving_tensors(self) -> list[Tensor]:
        tensors: list[Tensor] = [p for p in self.trained if p.requires_grad]
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                tensors += [value for value in state.values() if isinstance(value, Tensor)]
        return tensors

    def _clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        for stack, _ in self._stacks:
            stack.grad = None


def _can_take_back(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _START_FROM_ZEROS and not optimizer.defaults.get("dampening")


def _make(
    kind: MakeTorchOptimizer,
    parameters: Iterable[Tensor],
    learning_rate: float | Tensor,
    options: Mapping[str, Any],
    eps: float | None,
) -> optim.Optimizer:
    name = getattr(kind, "__name__", "the optimiser")
    taken = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        check_option_names(name, options, list(taken)[1:])
    arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in options.items()}
    if eps is not None and "eps" in taken and isinstance(taken["eps"].default, float):
        arguments.setdefault("eps", eps)
    try:
        return kind(parameters, lr=learning_rate, **arguments)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise ConfigError(f"{name} refuses {dict(options)}: {error}.") from None


def check_option_names(owner: str, options: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a keyword argument that the optimiser called `owner` does not take."""
    known = set(known) - {"lr", "learning_rate"}
    for name in options:
        if name not in known:
            raise ConfigError(f"{owner} has no argument '{name}'.{suggestion(str(name), known)}")
