"""`--async_mode`: learn from one cycle in a second thread, while the next is collected."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.algorithms.core.algorithm import Algorithm, Metrics
from trainer.algorithms.core.on_policy import OnPolicy
from trainer.envs.vector import handoff
from trainer.system.signals import StopRequested
from trainer.system.threads import JobThread


class _Snapshot:
    """A copy of a network that changes only when it is told to."""

    def __init__(self, source: nn.Module) -> None:
        self.network: Any = copy.deepcopy(source).requires_grad_(False)
        tensors = (module.state_dict().values() for module in (self.network, source))
        self._pairs = list(zip(*tensors, strict=True))

    def refresh(self) -> None:
        for own, source in self._pairs:
            own.copy_(source)


class Overlap:
    """Neither side starts a cycle before the other has finished one, which bounds the lag."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._setup, self._thread = algorithm.setup, JobThread()
        self._acting = _Snapshot(algorithm.policy)
        self.policy = self._acting.network  # the one that collects
        self._behaviour = _Snapshot(self.policy) if isinstance(algorithm, OnPolicy) else None
        self._setup.behaviour = self._behaviour.network if self._behaviour else None
        self._taken_at: int | None = None  # the gradient step at which it was copied

    def begin(self) -> None:
        """Before collecting. The first cycle has none before it, and takes the policy as it is."""
        if self._taken_at is None:
            self._refresh()

    def run(self, learn: Callable[[], Metrics], collect: Callable[[], None]) -> Metrics:
        """Both at once. Returns the metrics of `learn`, and its data's lag in gradient steps."""
        lag = self._setup.clock.gradient_steps - (self._taken_at or 0)
        if self._behaviour:
            self._behaviour.refresh()
        self._refresh()
        learning = self._thread.submit(handoff.without_spinning()(learn))
        try:
            collect()
        except StopRequested:
            pass  # The loop obeys it once learning has ended.
        except Exception:
            learning.exception()  # Nothing may be closed under a running update.
            raise
        return learning.result() | {"diagnostics/policy_lag": lag}

    def state_dict(self) -> dict[str, Any]:
        return {"policy": self.policy.state_dict(), "taken_at": self._taken_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self._taken_at = state["taken_at"]

    def close(self) -> None:
        self._thread.close()

    def _refresh(self) -> None:
        self._acting.refresh()
        self._taken_at = self._setup.clock.gradient_steps
