"""Steps of torch's optimisers, recorded as equal steps that read no tensor's value.

Torch's own take the step count out of its tensor, and branch on it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import optimizer as torch_optimizer

from trainer.accelerate.observer import Observer
from trainer.accelerate.python_state.state import PythonState

Group = dict[str, Any]
Trained = list[tuple[Tensor, Tensor, dict[str, Tensor]]]  # parameter, gradient, its state

_TOLERANCE = 0.05  # of a step's size. Muon's rounding to bfloat16 is the coarsest.
_ROUNDING = 1e-6  # of a value's size


def _number(value: Any, like: Tensor) -> Tensor:
    """A setting as a tensor. Coefficients are worked out in double precision, as in Python."""
    return like.new_zeros((), dtype=torch.float64) + value


def _count_step(state: dict[str, Tensor]) -> Tensor:
    return state["step"].add_(1).double()


def _decayed(group: Group, trained: Trained) -> Trained:
    """Apply weight decay: to the parameters if it is decoupled, and else to the gradients."""
    if group.get("maximize"):
        trained = [(parameter, -gradient, state) for parameter, gradient, state in trained]
    decay = _number(group["weight_decay"], trained[0][0])
    if group.get("decoupled_weight_decay") or "ns_steps" in group:
        kept = 1 - decay * group["lr"]
        for parameter, _, _ in trained:
            parameter.mul_(kept.to(parameter.dtype))
        return trained
    return [(p, gradient + decay.to(p.dtype) * p, state) for p, gradient, state in trained]


def _with_moments(group: Group, trained: Trained) -> Iterator[tuple[Any, ...]]:
    """Move Adam's moments. Gives each parameter, its state, t, 1 − β₁ᵗ and 1 − β₂ᵗ."""
    beta1, beta2 = (_number(beta, trained[0][0]) for beta in group["betas"])
    rate1, rate2 = 1 - beta1, 1 - beta2
    for parameter, gradient, state in trained:
        dtype, t = parameter.dtype, _count_step(state)
        state["exp_avg"].lerp_(gradient, rate1.to(dtype))
        state["exp_avg_sq"].mul_(beta2.to(dtype)).add_(rate2.to(dtype) * gradient * gradient)
        yield parameter, state, t, 1 - beta1**t, 1 - beta2**t


def _adam(group: Group, trained: Trained) -> None:
    """Kingma and Ba (2015), with AdamW's decay and AMSGrad's maximum."""
    for parameter, state, _, bias1, bias2 in _with_moments(group, trained):
        second = state["exp_avg_sq"]
        if group["amsgrad"]:
            second = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], second))
        spread = second.sqrt() * bias2.rsqrt().to(parameter.dtype) + group["eps"]
        parameter.sub_((group["lr"] / bias1).to(parameter.dtype) * state["exp_avg"] / spread)


def _radam(group: Group, trained: Trained) -> None:
    """Liu et al. (2020): plain momentum, until the second moment has enough samples ρ."""
    limit = 2 / (1 - _number(group["betas"][1], trained[0][0])) - 1
    for parameter, state, t, bias1, bias2 in _with_moments(group, trained):
        rho = limit - 2 * t * (1 - bias2) / bias2
        rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        scale = (rectifier * bias2).sqrt().to(parameter.dtype)
        adaptive = scale / (state["exp_avg_sq"].sqrt() + group["eps"])
        size = (group["lr"] / bias1).to(parameter.dtype)
        parameter.sub_(size * state["exp_avg"] * torch.where(rho > 5, adaptive, 1.0))


def _rmsprop(group: Group, trained: Trained) -> None:
    """Tieleman and Hinton (2012), with the centring and the momentum of Graves (2013)."""
    rate = 1 - group["alpha"]
    for parameter, gradient, state in trained:
        _count_step(state)
        square = state["square_avg"].mul_(group["alpha"]).add_(rate * gradient * gradient)
        if group["centered"]:
            square = square - state["grad_avg"].lerp_(gradient, rate).square()
        direction = gradient / (square.sqrt() + group["eps"])
        if group["momentum"] > 0:
            direction = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
        parameter.sub_(direction * group["lr"])


def _sgd(group: Group, trained: Trained) -> None:
    """With classical or Nesterov's momentum."""
    momentum, share = group["momentum"], 1 - group["dampening"]
    for parameter, gradient, state in trained:
        direction = gradient
        if momentum != 0:
            velocity = state["momentum_buffer"].mul_(momentum).add_(gradient * share)
            direction = gradient + velocity * momentum if group["nesterov"] else velocity
        parameter.sub_(direction * group["lr"])


def _muon(group: Group, trained: Trained) -> None:
    """Jordan et al. (2024): momentum, made nearly orthogonal by a Newton-Schulz iteration."""
    a, b, c = group["ns_coefficients"]
    momentum, rate = group["momentum"], 1 - group["momentum"]
    for parameter, gradient, state in trained:
        rows, columns = parameter.shape
        velocity = state["momentum_buffer"].lerp_(gradient, rate)
        x = (gradient.lerp(velocity, momentum) if group["nesterov"] else velocity).bfloat16()
        x = x.T if rows > columns else x
        x = x / x.norm().clamp(min=group["eps"])
        for _ in range(group["ns_steps"]):  # X ← aX + (bG + cG²)X, where G = XXᵀ
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        scale = math.sqrt(max(1, rows / columns))
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        direction = (x.T if rows > columns else x).to(parameter.dtype)
        parameter.sub_(direction * scale * group["lr"])


_EQUAL_STEPS: dict[type, Callable[[Group, Trained], None]] = {
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.RAdam: _radam,
    optim.RMSprop: _rmsprop,
    optim.SGD: _sgd,
    optim.Muon: _muon,
}


class OptimizerSteps(contextlib.ExitStack):
    """While it is entered, torch's step runs unrecorded, and our equal one is recorded after it.

    The two start from the same state and must agree. What stays is the result of torch's.
    """

    def __init__(self, state: PythonState, observer: Observer) -> None:
        super().__init__()
        self._state = state
        self._observer = observer
        self._unrecorded = contextlib.ExitStack()
        self._stepping: Any = None  # the optimiser whose step is under way
        self._before: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> "OptimizerSteps":
        self.enter_context(torch_optimizer.register_optimizer_step_pre_hook(self._before_step))
        self.enter_context(torch_optimizer.register_optimizer_step_post_hook(self._after_step))
        self.push(self._unrecorded)
        return self

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._observer.is_on:
            return
        if obstacle := _obstacle(optimizer, args, kwargs):
            self._observer.refuse(obstacle)
        if obstacle or type(optimizer) not in _EQUAL_STEPS:
            return
        tensors = _changed_by_step(optimizer)  # reading them has them watched
        self._stepping = optimizer
        self._unrecorded.enter_context(self._observer.paused())
        self._unrecorded.enter_context(self._state.true_values())
        self._before = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping, before, self._before = None, self._before, []
        if len(_changed_by_step(optimizer)) != len(before):
            self._unrecorded.close()
            self._observer.note_setup("an optimiser takes its first step")
            self._observer.missed_calls = True
            return
        with torch.no_grad():
            results = [tensor.clone() for tensor, _ in before]
            for tensor, content in before:
                tensor.copy_(content)
            self._unrecorded.close()
            for group in optimizer.param_groups:
                if trained := _trained(optimizer, group):
                    _EQUAL_STEPS[type(optimizer)](group, _decayed(group, trained))
            with self._observer.paused():
                for (tensor, content), result in zip(before, results, strict=True):
                    allowed = _TOLERANCE * (result - content).norm() + _ROUNDING * result.norm()
                    if (tensor - result).norm() > allowed + 1e-30:
                        name = type(optimizer).__name__
                        self._observer.refuse(f"this version of {name} takes an unknown step")
                    tensor.copy_(result)


def _trained(optimizer: optim.Optimizer, group: Group) -> Trained:
    with_gradient = (parameter for parameter in group["params"] if parameter.grad is not None)
    return [(p, p.grad, optimizer.state.get(p, {})) for p in with_gradient]


def _changed_by_step(optimizer: optim.Optimizer) -> list[Tensor]:
    tensors = []
    for group in optimizer.param_groups:
        for parameter, _, state in _trained(optimizer, group):
            tensors += [parameter, *(x for x in state.values() if isinstance(x, Tensor))]
    return tensors


def _obstacle(optimizer: Any, args: Any, kwargs: Any) -> str | None:
    """Why this step cannot be recorded. An optimiser of the user's own is followed as it is."""
    name = type(optimizer).__name__
    bases = [cls for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim.")]
    if bases == [optim.Optimizer]:
        return None
    if type(optimizer) not in _EQUAL_STEPS:
        names = ", ".join(cls.__name__ for cls in _EQUAL_STEPS)
        return f"{name}.step() is not compiled (use one of torch's {names})"
    if any(x is not None for x in (*args[1:], *kwargs.values())):
        return f"it gives {name}.step() a closure (call backward() first, and then step())"
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    everyones = (
        torch_optimizer._global_optimizer_pre_hooks | torch_optimizer._global_optimizer_post_hooks
    )
    if any(hooks) or len(everyones) > 2:
        return f"{name}.step() has hooks (call them yourself, before and after it)"
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            return f"{name} is differentiable"
        for parameter, gradient, state in _trained(optimizer, group):
            if gradient.is_sparse or parameter.dtype not in (torch.float32, torch.float64):
                return f"{name} has a sparse gradient, or a parameter of type {parameter.dtype}"
            if "step" in state and state["step"].device != parameter.device:
                return f"{name} counts its steps on the CPU (give it capturable=True)"
    return None
