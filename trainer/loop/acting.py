"""A policy acting for a fixed number of environments, through one captured call a step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.generators import DRAWING
from trainer.envs.spec import MASK, Obs
from trainer.networks.policy import Policy


class Actor:
    """Its inputs, outputs and state are tensors that stay put, so a replay takes no arguments."""

    def __init__(
        self, policy: Policy, n: int, accelerator: Accelerator, deterministic: bool
    ) -> None:
        self._policy, self._n, self._deterministic = policy, n, deterministic

        def mirrored(shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, torch.Tensor]:
            """On the CPU, the two share their memory."""
            array = np.zeros((n, *shape), dtype)
            return array, torch.from_numpy(array).to(accelerator.device)

        needed = [*policy.features.reader.names, MASK]
        layout = policy.spec.observation_layout()
        self._obs = {name: mirrored(*layout[name]) for name in layout if name in needed}
        self.action, self._action = mirrored(*policy.head.packed.layout)  # as the ring stores it
        self._packed_array, self._packed = mirrored(*policy.spec.action_layout())
        self._on_cpu = self._action.is_cpu
        self.state = policy.initial_state(n)
        self.captured = Captured(self._act, "Acting", accelerator)
        self._captured_random = Captured(self._act_randomly, "Random acting", accelerator)

    def __call__(self, obs: Obs, randomly: bool = False, goes_on: bool = False) -> np.ndarray:
        """The packed actions, which the next call overwrites.

        `goes_on` says that only the environments have run since the last call.
        """
        for name, (array, tensor) in self._obs.items():
            array[...] = obs[name]
            if not self._on_cpu:
                tensor.copy_(torch.from_numpy(array))
        captured = self._captured_random if randomly else self.captured
        captured.again() if goes_on else captured()
        if not self._on_cpu:
            self.action[...], self._packed_array[...] = self._action.cpu(), self._packed.cpu()
        return self._packed_array

    def restart(self, envs: Sequence[int]) -> None:
        """These environments begin new episodes."""
        if self.state and len(rows := list(envs)):
            with DRAWING:
                for name, fresh in self._policy.initial_state(len(rows)).items():
                    self.state[name][rows] = fresh

    def refresh(self, step: int) -> None:
        """Before each step of a rollout or an episode, for exploration that is held for a while."""
        if self.state:
            with DRAWING:
                self._policy.head.refresh(self.state, step)

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        for name, value in state.items():
            self.state[name].copy_(value)

    @torch.no_grad()
    def _act(self) -> None:
        action, changed = self._policy.act(self._inputs(), self.state, self._deterministic)
        self.load_state(changed)
        self._publish(action)

    def _act_randomly(self) -> None:
        self._publish(self._policy.head.packed.random(self._n, self._inputs().get(MASK)))

    def _inputs(self) -> dict[str, Any]:
        return {name: tensor for name, (_, tensor) in self._obs.items()}

    def _publish(self, action: torch.Tensor) -> None:
        self._action.copy_(action)
        self._packed.copy_(self._policy.head.packed(action))
