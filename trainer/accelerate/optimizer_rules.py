"""The steps of torch's optimisers, written so that they read no tensor's value.

Torch's own take the step count out of its tensor, and branch on it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

Group = dict[str, Any]
Trained = list[tuple[Tensor, Tensor, dict[str, Tensor]]]  # parameter, gradient, its state


class _Step(NamedTuple):
    """What an optimiser subtracts from one parameter: `size` × `direction`."""

    size: Any
    direction: Tensor


Rule = Callable[[Group, Trained], Iterator[_Step]]


def _number(value: Any, trained: Trained) -> Tensor:
    """A setting as a tensor. Coefficients are worked out in double precision, as in Python."""
    return trained[0][0].new_zeros((), dtype=torch.float64) + value


def take_step(steps: Rule, group: Group, trained: Trained) -> None:
    """Weight decay, and a rule's steps. Each tensor is written once, so that its loops fuse."""
    if group.get("maximize"):
        trained = [(parameter, -gradient, state) for parameter, gradient, state in trained]
    decay, kept = _number(group["weight_decay"], trained), None
    if group.get("decoupled_weight_decay") or steps is _muon:
        kept = 1 - decay * group["lr"]
    else:
        trained = [(p, gradient + decay.to(p.dtype) * p, state) for p, gradient, state in trained]
    for (parameter, _, _), step in zip(trained, steps(group, trained), strict=True):
        decayed = parameter if kept is None else parameter * kept.to(parameter.dtype)
        parameter.copy_(decayed - step.direction * step.size)


def _count_steps(trained: Trained) -> Tensor:
    """Add 1 to each parameter's count of steps, and give them all as a vector."""
    return torch.stack([state["step"].add_(1) for _, _, state in trained]).double()


def _move_moments(group: Group, trained: Trained) -> tuple[Tensor, Tensor, Tensor]:
    """Move Adam's moments. Gives t, 1 − β₁ᵗ and 1 − β₂ᵗ, with an entry for each parameter."""
    beta1, beta2 = (_number(beta, trained) for beta in group["betas"])
    rate1, rate2 = 1 - beta1, 1 - beta2
    for parameter, gradient, state in trained:
        state["exp_avg"].lerp_(gradient, rate1.to(parameter.dtype))
        state["exp_avg_sq"].lerp_(gradient * gradient, rate2.to(parameter.dtype))
    t = _count_steps(trained)
    return t, 1 - beta1**t, 1 - beta2**t


def _adam(group: Group, trained: Trained) -> Iterator[_Step]:
    """Kingma and Ba (2015), with AMSGrad's maximum."""
    _, bias1, bias2 = _move_moments(group, trained)
    sizes, scales, eps = group["lr"] / bias1, bias2.rsqrt(), _number(group["eps"], trained)
    for (parameter, _, state), size, scale in zip(trained, sizes, scales, strict=True):
        dtype, second = parameter.dtype, state["exp_avg_sq"]
        if group["amsgrad"]:
            second = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], second))
        spread = second.sqrt() * scale.to(dtype) + eps.to(dtype)
        yield _Step(size.to(dtype), state["exp_avg"] / spread)


def _radam(group: Group, trained: Trained) -> Iterator[_Step]:
    """Liu et al. (2020): plain momentum, until the second moment has enough samples ρ."""
    t, bias1, bias2 = _move_moments(group, trained)
    limit = 2 / (1 - _number(group["betas"][1], trained)) - 1
    rho = limit - 2 * t * (1 - bias2) / bias2
    rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
    each = zip(trained, group["lr"] / bias1, (rectifier * bias2).sqrt(), rho > 5, strict=True)
    for (parameter, _, state), size, scale, is_adaptive in each:
        adaptive = scale.to(parameter.dtype) / (state["exp_avg_sq"].sqrt() + group["eps"])
        direction = state["exp_avg"] * torch.where(is_adaptive, adaptive, 1.0)
        yield _Step(size.to(parameter.dtype), direction)


def _rmsprop(group: Group, trained: Trained) -> Iterator[_Step]:
    """Tieleman and Hinton (2012), with the centring and the momentum of Graves (2013)."""
    rate = 1 - group["alpha"]
    _count_steps(trained)
    for _, gradient, state in trained:
        square = state["square_avg"].lerp_(gradient * gradient, rate)
        if group["centered"]:
            square = square - state["grad_avg"].lerp_(gradient, rate).square()
        direction = gradient / (square.sqrt() + group["eps"])
        if group["momentum"] > 0:
            velocity = state["momentum_buffer"]
            direction = velocity.copy_(direction + velocity * group["momentum"])
        yield _Step(group["lr"], direction)


def _sgd(group: Group, trained: Trained) -> Iterator[_Step]:
    """With classical or Nesterov's momentum."""
    momentum, share = group["momentum"], 1 - group["dampening"]
    for _, gradient, state in trained:
        direction = gradient
        if momentum != 0:
            velocity = state["momentum_buffer"]
            velocity.copy_(gradient * share + velocity * momentum)
            direction = gradient + velocity * momentum if group["nesterov"] else velocity
        yield _Step(group["lr"], direction)


def _muon(group: Group, trained: Trained) -> Iterator[_Step]:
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
        yield _Step(group["lr"] * scale, (x.T if rows > columns else x).to(parameter.dtype))


RULES: dict[type[optim.Optimizer], Rule] = {
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.RAdam: _radam,
    optim.RMSprop: _rmsprop,
    optim.SGD: _sgd,
}
if hasattr(optim, "Muon"):  # from torch 2.9
    RULES[optim.Muon] = _muon
