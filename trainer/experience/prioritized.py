"""Prioritised experience replay (Schaul et al., 2016), on a sum tree."""

from typing import Any

import gin
import numpy as np

from trainer.config.setting_types import Fraction, Positive, checked
from trainer.experience.batches import Batch
from trainer.experience.ring import Experience
from trainer.experience.samplers import Uniform
from trainer.system.compiling import compiled


@compiled
def set_leaves(tree: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    """Set leaves of a tree whose node i is the sum of 2i and 2i + 1. No rounding accumulates."""
    for i, leaf in enumerate(leaves):
        node = len(tree) // 2 + leaf
        tree[node] = values[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@compiled
def find_leaves(tree: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The leaf at each share of the total. Never one of weight 0."""
    leaves = np.empty(len(shares), np.int64)
    for i, share in enumerate(shares):
        node, mass = 1, share * tree[1]
        while node < len(tree) // 2:
            node *= 2
            if mass >= tree[node] and tree[node + 1] > 0:
                mass -= tree[node]
                node += 1
        leaves[i] = node - len(tree) // 2
    return leaves


class _ByPriority(Uniform):
    """The base of samplers that draw in proportion to a priority."""

    def __init__(self) -> None:
        self._tree = np.zeros(0)
        self._largest = 1.0
        self._known = 0  # the index up to which transitions have a priority

    def sample(self, experience: Experience, size: int, progress: float = 0.0) -> Batch:
        self._admit(experience)
        capacity = len(self._tree) // 2
        leaves = find_leaves(self._tree, (np.arange(size) + self.rng.random(size)) / size)
        priorities = self._tree[capacity + leaves]
        indices = experience.start + (leaves - experience.start) % capacity
        weight = self._weights(priorities, progress).astype(np.float32)
        return experience.batch(indices, self.gamma, self.return_steps, weight)

    def report(self, indices: np.ndarray, errors: np.ndarray) -> None:
        priorities = self._priorities(np.abs(errors, dtype=np.float64))
        self._largest = max(self._largest, float(priorities.max()))
        set_leaves(self._tree, indices % (len(self._tree) // 2), priorities)

    def _priorities(self, errors: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _weights(self, priorities: np.ndarray, progress: float) -> np.ndarray:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        capacity = len(self._tree) // 2
        leaves = self._tree[capacity : capacity + self._known]
        return {
            "capacity": capacity,
            "leaves": leaves,
            "largest": self._largest,
            "known": self._known,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tree = np.zeros(2 * state["capacity"])
        set_leaves(self._tree, np.arange(len(state["leaves"])), state["leaves"])
        self._largest = state["largest"]
        self._known = state["known"]

    def _admit(self, experience: Experience) -> None:
        capacity = experience.steps * experience.n_envs
        if not len(self._tree):
            self._tree = np.zeros(2 * capacity)
        if self._known < experience.end:
            new = np.arange(max(self._known, experience.start), experience.end)
            priorities = np.where(experience.column("skipped", new), 0.0, self._largest)
            set_leaves(self._tree, new % capacity, priorities)
            self._known = experience.end


@gin.configurable(module="trainer")
class Prioritized(_ByPriority):
    """A sampler that draws transitions with large TD errors more often (Schaul et al., 2016).

    P(i) ∝ (|δᵢ| + eps)^alpha, and the weights are (N P(i))^−β over the batch's largest.
    β rises from `beta` to 1 over the run. A new transition gets the largest priority seen so far.
    """

    depends_on_length = True

    @checked
    def __init__(self, alpha: Fraction = 0.6, beta: Fraction = 0.4, eps: Positive = 1e-6) -> None:
        super().__init__()
        self.alpha = alpha
        self.beta = beta
        self.eps = eps

    def _priorities(self, errors: np.ndarray) -> np.ndarray:
        return (errors + self.eps) ** self.alpha

    def _weights(self, priorities: np.ndarray, progress: float) -> np.ndarray:
        beta = self.beta + (1 - self.beta) * min(progress, 1)
        return (priorities.min() / priorities) ** beta


@gin.configurable(module="trainer")
class LossAdjusted(_ByPriority):
    """The sampler of loss-adjusted prioritised replay, or LAP (Fujimoto et al., 2020).

    P(i) ∝ max(|δᵢ|, 1)^alpha. It has no importance weights, and suits a Huber loss. A new
    transition gets the largest priority in the buffer, which is found anew every 250 updates.
    """

    @checked
    def __init__(self, alpha: Fraction = 0.4) -> None:
        super().__init__()
        self.alpha = alpha
        self._reports = 0

    def report(self, indices: np.ndarray, errors: np.ndarray) -> None:
        super().report(indices, errors)
        self._reports += 1
        if self._reports % 250 == 0:
            self._largest = float(self._tree[len(self._tree) // 2 :].max())

    def _priorities(self, errors: np.ndarray) -> np.ndarray:
        return np.maximum(errors, 1) ** self.alpha

    def _weights(self, priorities: np.ndarray, progress: float) -> np.ndarray:
        return np.ones_like(priorities)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reports": self._reports}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._reports = state["reports"]
