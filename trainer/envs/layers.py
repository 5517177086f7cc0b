"""An environment and its wrappers, whether it is a single or a vector one."""

import copy
from typing import Any, Protocol

import gymnasium as gym

from trainer.envs.games.apis import is_game
from trainer.envs.games.joint import JointEnv


class Stateful(Protocol):
    """An environment or a wrapper with state that outlives an episode."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Layers(list[Any]):
    """An environment's wrappers, outermost first, and then the environment.

    Wrappers do not forward attributes, so each layer is asked in turn.
    """

    def __init__(self, env: Any) -> None:
        super().__init__([env])
        while (inner := _wrapped_by(self[-1])) is not None:
            self.append(inner)
        # Asked of the class, because a wrapper may forward attributes to what it wraps.
        self.stateful: list[Stateful] = [
            layer for layer in self if hasattr(type(layer), "state_dict")
        ]

    def owner(self, name: str) -> Any:
        """The outermost layer that has this attribute, or None."""
        return next((layer for layer in self if hasattr(layer, name)), None)

    def find(self, name: str) -> Any:
        """The attribute itself, or None."""
        return None if (layer := self.owner(name)) is None else getattr(layer, name)

    __call__ = find  # so that the layers can be handed over wherever a `find` is wanted

    def states(self) -> list[Any]:
        return [copy.deepcopy(layer.state_dict()) for layer in self.stateful]

    def load_states(self, states: list[Any]) -> None:
        for layer, state in zip(self.stateful, states, strict=False):
            layer.load_state_dict(copy.deepcopy(state))


def _wrapped_by(layer: Any) -> Any:
    """The environment inside a wrapper, or None. PettingZoo's wrappers have no common base."""
    if isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper):
        return layer.env
    if isinstance(layer, JointEnv) or is_game(layer):
        held = map(getattr(layer, "__dict__", {}).get, ("env", "aec_env"))
        return next(filter(is_game, held), None)
    return None
