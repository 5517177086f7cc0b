"""`--async_mode`: learn from one cycle in a second thread, while the next is collected."""

import copy
from typing import Any

from trainer.algorithms.core.learner import Metrics
from trainer.algorithms.core.on_policy import OnPolicy
from trainer.envs.spec import Obs
from trainer.envs.vector import handoff
from trainer.envs.vector.base import VecEnv
from trainer.networks.policy import Policy
from trainer.run.agent import Agent
from trainer.run.cycle import OnlineCycle
from trainer.run.recording import Recorder
from trainer.system.signals import StopRequested, StopSignal
from trainer.system.threads import JobThread


class _Snapshot:
    """A copy of a policy that changes only when it is told to."""

    def __init__(self, source: Policy) -> None:
        self.policy = copy.deepcopy(source).requires_grad_(False)
        own, theirs = self.policy.state_dict().values(), source.state_dict().values()
        self._pairs = list(zip(own, theirs, strict=True))

    def refresh(self) -> None:
        for own, source in self._pairs:
            own.copy_(source)


class OverlappedCycle(OnlineCycle):
    """Collects the next cycle's steps with a copy of the policy, while the agent learns.

    Neither side starts a cycle before the other has finished one, which bounds the lag.
    """

    def __init__(
        self, agent: Agent, envs: VecEnv, obs: Obs, recorder: Recorder, restore_envs: bool
    ) -> None:
        self._acting = _Snapshot(agent.algorithm.collecting_policy)
        self._snapshots = [self._acting]  # oldest first
        if isinstance(agent.algorithm, OnPolicy):  # It asks what collected the rollout in hand.
            behaviour = _Snapshot(self._acting.policy)
            agent.algorithm.setup.behaviour = behaviour.policy
            self._snapshots.insert(0, behaviour)
        self._copied_at: int | None = None  # the gradient step of the acting policy's weights
        super().__init__(agent, envs, obs, recorder, restore_envs, self._acting.policy)
        self._thread = JobThread()

    def collect(self, stop: StopSignal) -> None:
        """Take over what was collected ahead. The first cycle has nothing, and collects it now."""
        if self._copied_at is None:
            self._refresh_snapshots()
        super().collect(stop)

    def learn(self, stop: StopSignal) -> None:
        self.agent.before_learning()
        lag = self.agent.clock.gradient_steps - (self._copied_at or 0)
        self._refresh_snapshots()
        metrics = self._learn_while_collecting(stop)
        self.agent.after_learning(metrics | {"diagnostics/policy_lag": lag})

    def state_dict(self) -> dict[str, Any]:
        overlap = {"policy": self._acting.policy.state_dict(), "taken_at": self._copied_at}
        return super().state_dict() | {"overlap": overlap}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if overlap := state.get("overlap"):  # The run may have begun without --async_mode.
            self._acting.policy.load_state_dict(overlap["policy"])
            self._copied_at = overlap["taken_at"]

    def close(self) -> None:
        self._thread.close()

    def _learn_while_collecting(self, stop: StopSignal) -> Metrics:
        is_last = self.agent.clock.steps >= self.agent.clock.total_steps
        learning = self._thread.submit(handoff.without_spinning()(self.agent.learn))
        try:
            if not is_last:
                self.collector.collect_ahead(stop)
        except StopRequested:
            pass  # The next cycle obeys it, once learning has ended.
        except Exception:
            learning.exception()  # Nothing may be closed under a running update.
            raise
        return learning.result()

    def _refresh_snapshots(self) -> None:
        for snapshot in self._snapshots:
            snapshot.refresh()
        self._copied_at = self.agent.clock.gradient_steps
