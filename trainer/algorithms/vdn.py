"""Value decomposition networks (Sunehag et al., 2018), trained as PQN is (Gallici et al., 2025)."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from trainer import PQN, Clock, Experience, Metrics, Samples, configurable


@configurable(without=PQN.unused_settings)
class VDN(PQN):
    """Value decomposition (Sunehag et al., 2018) on PQN: a team's Q is the sum of its agents'.

    That sum is trained on the sum of their rewards, so each agent learns what it adds to the team.
    `batch_size` counts steps of the whole team. The agents must act at once.

    Choose it with `train_rl.algorithm = @VDN`. Its settings are PQN's, bound as `VDN.n_steps`.
    """

    shares_rewards: ClassVar[bool] = True

    def build(self) -> None:
        if not self.spec.is_of_a_team:
            self.refuse("is for a PettingZoo environment, and this one has one agent. Use @PQN")
        if self.spec.is_turn_based:
            self.refuse(
                "adds up the values of agents that act at once, and these take turns. Use the "
                "environment's parallel_env, or @PQN"
            )
        super().build()

    def learn(self, experience: Experience, clock: Clock) -> Metrics:
        samples, rows = self.samples(experience, self.q_lambda)
        samples = samples._replace(
            extras={**samples.extras, "is_present": rows == np.arange(len(rows))}
        )
        # Teammates are neighbours in a rollout, so this makes each array [step, agent, ...].
        by_step = samples.map(lambda x: x.reshape(-1, self.spec.team_size, *x.shape[1:]))
        steps = self.rows_to_train_on(skipped=~by_step.extras["is_present"].any(1))
        length = self.sequence_length if self.recurrent else None
        for _ in range(self.n_epochs):
            self.update_each(self.minibatches(by_step, steps, self.batch_size, length))
        return {"diagnostics/epsilon": self._epsilon}

    def loss(self, batch: Samples[Tensor]) -> tuple[Tensor, Metrics]:
        """½ E[(Σᵢ Qᵢ(oᵢ, aᵢ) − Σᵢ Gᵢ)²], over the agents that are present.

        A λ-return is linear in rewards and values, so the sum of the agents' is the team's.
        """
        sequences, size = batch.sequences, self.spec.team_size
        if sequences is not None:
            agents = torch.arange(size, device=sequences.rows.device)
            sequences = sequences._replace(rows=(sequences.rows[:, None] * size + agents).flatten())
        by_agent = batch.map(lambda x: x.flatten(0, 1))._replace(sequences=sequences)
        is_present = batch.extras["is_present"]
        q = torch.where(is_present, self.q_of_actions(by_agent).view(-1, size), 0).sum(1)
        target = torch.where(is_present, batch.target, 0).sum(1)
        loss = 0.5 * (q - target).square().mean()
        return loss, {"loss/q": loss, "diagnostics/q": q.mean()}
