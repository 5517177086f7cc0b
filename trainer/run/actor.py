"""A policy acting for a fixed number of environments, through one captured call a step."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from trainer.accelerate.capture import Accelerator, Captured
from trainer.accelerate.compiler.splitting import Rows
from trainer.accelerate.devices import staging_array, to_device
from trainer.accelerate.generators import DRAWING
from trainer.envs.spec import AGENT, MASK, Obs
from trainer.envs.vector.stretch import CHOICE, PACKED, STATE
from trainer.networks.heads import DeterministicHead, Head
from trainer.networks.memory import MEMORY
from trainer.networks.policy import Policy


def has_simple_state(head: Head) -> bool:
    """Whether episodes begin with a state of zeros, which only acting changes."""
    kind = type(head)
    begins_at_zero = kind.initial_state in (Head.initial_state, DeterministicHead.initial_state)
    return begins_at_zero and kind.refresh is Head.refresh


class Acting(Protocol):
    """Whatever chooses the actions of several environments, as an `Actor` does."""

    def __call__(self, obs: Obs) -> np.ndarray: ...

    def restart(self, envs: Sequence[int]) -> None: ...

    def refresh(self, step: int) -> None: ...


class Actor:
    """Calls a policy for `n` environments, and carries its state from step to step.

    Its inputs, outputs and state are tensors that stay put, so a replay takes no arguments. A
    `portable` actor is compiled so that backends can run its code for some of the environments.
    """

    def __init__(
        self,
        policy: Policy,
        n: int,
        accelerator: Accelerator,
        deterministic: bool,
        portable: bool = False,
    ) -> None:
        self.max_threads = accelerator.max_threads
        self._policy = policy
        self._n = n
        self._deterministic = deterministic

        def mirrored(shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, torch.Tensor]:
            """An array and a tensor for the same data. On the CPU, they share their memory."""
            array = staging_array((n, *shape), dtype, accelerator.device)
            return array, to_device(array, accelerator.device)

        needed = [*policy.features.reader.names, MASK, AGENT]
        layout = policy.spec.observation_layout()
        # The captured functions read only the tensors, so the arrays are kept apart from them.
        self._obs_arrays: Obs = {}
        self._obs: Obs = {}
        for name in layout:
            if name in needed:
                self._obs_arrays[name], self._obs[name] = mirrored(*layout[name])
        self.action, self._action = mirrored(*policy.head.packed.layout)  # as the ring stores it
        self._packed_array, self._packed = mirrored(*policy.spec.action_layout())
        self._on_cpu = self._action.is_cpu
        self._is_pinned = self._action.is_cuda
        self.state = policy.initial_state(n)
        self.arrays: dict[str, np.ndarray] = {}  # all of a portable actor's, each [env, ...]
        if portable and self._on_cpu and has_simple_state(policy.head):
            self.arrays = {f"obs/{name}": array for name, array in self._obs_arrays.items()}
            self.arrays |= {STATE + name: tensor.numpy() for name, tensor in self.state.items()}
            self.arrays |= {CHOICE: self.action, PACKED: self._packed_array}
        rows = Rows(n, list(self.arrays.values()), stand_alone=True) if self.arrays else None
        self.captured = Captured(self._act, "Acting", accelerator, rows)
        self.captured_random = Captured(self._act_randomly, "Random acting", accelerator)

    def __call__(self, obs: Obs, randomly: bool = False, goes_on: bool = False) -> np.ndarray:
        """The packed actions, which the next call overwrites.

        `goes_on` says that only the environments have run since the last call.
        """
        for name, array in self._obs_arrays.items():
            array[...] = obs[name]
            if not self._on_cpu:
                source = torch.from_numpy(array).to(self._obs[name].dtype)
                self._obs[name].copy_(source, non_blocking=self._is_pinned)
        captured = self.captured_random if randomly else self.captured
        if goes_on:
            captured.again()
        else:
            captured()
        if not self._on_cpu:
            torch.from_numpy(self.action).copy_(self._action, non_blocking=self._is_pinned)
            torch.from_numpy(self._packed_array).copy_(self._packed)  # which waits for it all
        return self._packed_array

    def restart(self, envs: Sequence[int]) -> None:
        """These environments begin new episodes."""
        if self.state and len(rows := list(envs)):
            with DRAWING:
                for name, fresh in self._policy.initial_state(len(rows)).items():
                    self.state[name][rows] = fresh

    def refresh(self, step: int) -> None:
        """Redraw exploration that is held for a while. Called before each step."""
        if self.state:
            with DRAWING:
                self._policy.head.refresh(self.state, step)

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        for name, value in state.items():
            self.state[name].copy_(value)

    @torch.no_grad()
    def _act(self) -> None:
        action, changed = self._policy.act(dict(self._obs), self.state, self._deterministic)
        self.load_state(changed)
        self._publish(action)

    @torch.no_grad()
    def _act_randomly(self) -> None:
        if (memory := self._policy.memory) is not None:  # Replay needs its state at every step.
            state = self.state[MEMORY]
            state.copy_(memory(self._policy.features(dict(self._obs)), state)[1])
        self._publish(self._policy.head.packed.random(self._n, self._obs.get(MASK)))

    def _publish(self, action: torch.Tensor) -> None:
        self._action.copy_(action)
        self._packed.copy_(self._policy.head.packed(action))
