"""Build a user's head and try it once, so that a mistake shows before training."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.accelerate.devices import on_default_device
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError
from trainer.networks.actions import Enumerated
from trainer.networks.distributions import FromTorch
from trainer.networks.heads import Head
from trainer.storage.archives import check_storable

_ROWS = 3


def make_own_head(
    make: Callable[..., Head], spec: EnvSpec, inputs: int, options: Mapping[str, Any]
) -> Head:
    """`make(spec, inputs, **options)`, or a ConfigError that says what is wrong with it."""
    name = getattr(make, "__name__", "The head")
    try:
        inspect.signature(make).bind(spec, inputs, **options)
        check_storable(dict(options))
    except TypeError as error:
        arguments = ", ".join(["spec", "inputs", *(f"{key}=..." for key in options)])
        raise ConfigError(f"A head is built here as {name}({arguments}): {error}") from None
    head = make(spec, inputs, **options)
    if not isinstance(head, Head):
        raise ConfigError(f"A head is a subclass of trainer.Head, which {name} is not.")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        on_default_device(head)
        _try_out(head.eval(), spec, torch.zeros(_ROWS, inputs))
    return head


def _try_out(head: Head, spec: EnvSpec, latent: Tensor) -> None:
    mask = torch.ones(_ROWS, sum(spec.choices), dtype=torch.bool) if spec.masked else None
    state = head.initial_state(_ROWS)
    for deterministic in (True, False):
        action, given = head.act(latent, mask, state, deterministic)
        _require_shape(head, "an action", action, head.packed.layout[0])
    for name, shape in head.extras.items():
        _require_shape(head, f"the extra '{name}' from `act`", given.get(name), shape)
    for name in given.keys() - head.extras.keys() - state.keys():
        raise ConfigError(
            f"{type(head).__name__}.act returns '{name}', which is in neither its `extras` nor "
            "its `initial_state`."
        )
    output = head(latent, mask)
    if isinstance(output, FromTorch):
        _require_all_options(head, spec, output.distribution)
    if not isinstance(output, Tensor) and (log_prob := getattr(output, "log_prob", None)):
        _require_shape(head, "`log_prob`", log_prob(action), ())


def _require_all_options(head: Head, spec: EnvSpec, distribution: Any) -> None:
    """A categorical over too few actions would never take the others."""
    if not isinstance(distribution, torch.distributions.Categorical) or not spec.choices:
        return
    count = head.packed.count if isinstance(head.packed, Enumerated) else max(spec.choices)
    options = distribution.param_shape[-1]
    if options != count:
        raise ConfigError(
            f"{type(head).__name__} must give a Categorical of {count} options for "
            f"{spec.action_space}, and gave one of {options}."
        )


def _require_shape(head: Head, what: str, value: Any, shape: tuple[int, ...]) -> None:
    found = list(value.shape) if isinstance(value, Tensor) else value
    if found != [_ROWS, *shape]:
        raise ConfigError(
            f"{type(head).__name__} must give {what} of shape {[_ROWS, *shape]} for a batch of "
            f"{_ROWS}, and gave {found}."
        )
