"""TD7 (Fujimoto et al., 2023): TD3 with learned embeddings, prioritised replay and checkpoints.

The embeddings are z = f(s) and w = g(z, a). They have three generations. The live one only learns.
The actor and the critics use its last copy, and their targets the copy before that.
"""

import copy
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import (
    FIXED,
    Activation,
    Batch,
    Clock,
    Count,
    Experience,
    LossAdjusted,
    Metrics,
    NonNegative,
    OffPolicy,
    Scheduled,
    Target,
    UnitScale,
    configurable,
    critic_metrics,
    mlp,
)


class Critics(nn.Module):
    """Two of Q(s, a, w, z), as [critic, batch]. `embed` is g, which stays frozen here."""

    def __init__(
        self, features: Any, actions: int, size: int, hidden: Sequence[int], activation: str
    ) -> None:
        super().__init__()
        self.features = features
        self.embed = nn.Sequential(mlp([size + actions, size, size], "elu"), nn.Linear(size, size))
        self.embed.requires_grad_(False)
        self.firsts = nn.ModuleList()
        self.rests = nn.ModuleList()
        sizes = [3 * size, *hidden]
        for _ in range(2):
            self.firsts.append(nn.Sequential(nn.Linear(features.size + actions, size), UnitScale()))
            self.rests.append(nn.Sequential(mlp(sizes, activation), nn.Linear(sizes[-1], 1)))
        # The least and the greatest target: so far, and as of the last copy.
        self.seen_range = nn.Buffer(torch.tensor([1e8, -1e8]))
        self.clip_range = nn.Buffer(torch.zeros(2))

    def forward(self, obs: dict[str, Tensor], z: Tensor, action: Tensor) -> Tensor:
        x = torch.cat([self.features(obs), action], 1)
        w = self.embed(torch.cat([z, action], 1))
        pairs = zip(self.firsts, self.rests, strict=True)
        return torch.stack([rest(torch.cat([first(x), w, z], 1))[:, 0] for first, rest in pairs])


def embedding(actor: Any, obs: dict[str, Tensor]) -> Tensor:
    """z, by the generation of f that this actor holds."""
    return actor.head.embed(actor.features(obs).detach())


class Trial:
    """The episodes for which an actor is held still, to see whether it is the best so far.

    An actor is judged by its worst episode, and fails as soon as one is below the best actor's.
    """

    LONGEST_EPISODE = 10_000  # steps, after which an endless one is judged as if it had ended

    def __init__(self) -> None:
        self.best = -math.inf
        self.worst = math.inf
        self.episodes = 0
        self.begin_episode()

    def begin_episode(self) -> None:
        self.episode_return = 0.0
        self.episode_length = 0

    def add_step(self, reward: float, ended: bool, episodes_needed: int) -> str | None:
        """'passed' or 'failed' if this step ends the trial."""
        self.episode_return += reward
        self.episode_length += 1
        if not ended and self.episode_length < self.LONGEST_EPISODE:
            return None
        self.worst = min(self.worst, self.episode_return)
        self.episodes += 1
        self.begin_episode()
        if self.worst < self.best:
            verdict = "failed"
        elif self.episodes >= episodes_needed:
            verdict, self.best = "passed", self.worst
        else:
            return None
        self.worst, self.episodes = math.inf, 0
        return verdict


@configurable(without=["tau", "head_class"])
class TD7(OffPolicy):
    """TD7 (Fujimoto et al., 2023): off-policy, for Box actions.

    It is TD3 whose actor and critics also see embeddings that are trained to predict the next
    state's. It draws transitions by their error, and clips targets to the range seen so far. With
    `keep_best_policy`, it learns only between episodes, and its policy is the best actor so far.

    Choose it with `train_rl.algorithm = @TD7`. docs/algorithms.md lists its settings.
    """

    sampler: Annotated[Any, FIXED] = LossAdjusted
    embedding_size: Annotated[Count, FIXED] = 256
    critic_activation: Annotated[Activation, FIXED] = "elu"
    policy_delay: Count = 2
    target_update_interval: Count = 250  # updates
    target_policy_noise: Scheduled = 0.2
    target_noise_clip: NonNegative = 0.5
    action_noise: Scheduled = 0.1  # its deviation, where actions span [−1, 1]
    keep_best_policy: Annotated[bool, FIXED] = False  # the paper's checkpoints
    long_trials_after: Count = 750_000  # updates
    long_trial_episodes: Count = 20

    needs_box_actions: ClassVar[bool] = True
    has_separable_parts: ClassVar[bool] = False  # Actor and critics need their embeddings.

    def build(self) -> None:
        self.require_actions(continuous=True)
        if self.keep_best_policy and (self.n_envs > 1 or self.train_freq > 1):
            self.refuse("needs n_envs and train_freq of 1 to keep_best_policy", "keep_best_policy")
        size = self.embedding_size
        self.actor = self.policy = self.make_policy(
            "embedding",
            hidden_sizes=(),
            size=size,
            layers=self.hidden_sizes,
            activation=self.activation,
        )
        self.critic = Critics(
            self.critic_features(),
            self.spec.action_size,
            size,
            self.critic_sizes,
            self.critic_activation,
        )
        self.embed_state = copy.deepcopy(self._head.embed).requires_grad_(True)
        self.embed_action = copy.deepcopy(self.critic.embed).requires_grad_(True)
        live = [*self.embed_state.parameters(), *self.embed_action.parameters()]
        self.embedding_optimizer = self.make_optimizer(live)
        self.critic_optimizer = self.make_optimizer(self.critic.parameters())
        self.actor_optimizer = self.make_optimizer(self.actor.own_parameters())
        self.critic_target = Target(self.critic)
        self.actor_target = Target(self.actor)

        if self.keep_best_policy:
            self.best_actor = Target(self.actor)
            self.policy = cast(Any, self.best_actor.network)
            self.trial = Trial()
            self.updates_owed = 0

    @property
    def collecting_policy(self) -> Any:
        return self.actor

    @property
    def _head(self) -> Any:
        return self.actor.head

    def prepare(self, clock: Clock) -> None:
        for policy in (self.actor, self.policy):
            cast(Any, policy.head).noise_scale.fill_(self.action_noise)

    def updates_due(self, experience: Experience, clock: Clock) -> int:
        due = super().updates_due(experience, clock)
        if not self.keep_best_policy:
            return due
        self.updates_owed += due
        rows = experience.end - np.array([2, 1])  # the step before, and this one
        ended = experience.column("terminated", rows) | experience.column("truncated", rows)
        if ended[0]:  # Resuming may have cut an episode short since that step was seen.
            self.trial.begin_episode()
        if experience.column("skipped", rows)[1]:
            return 0
        reward = float(experience.column("reward", rows)[1])
        is_late = clock.gradient_steps >= self.long_trials_after
        episodes = self.long_trial_episodes if is_late else 1
        verdict = self.trial.add_step(reward, bool(ended[1]), episodes)
        if clock.gradient_steps == 0:  # Random actions set no standard.
            self.trial.best = -math.inf
        if verdict is None:
            return 0
        if verdict == "passed":
            self.best_actor.follow(1.0)
        due, self.updates_owed = self.updates_owed, 0
        if not is_late and clock.gradient_steps + due >= self.long_trials_after:
            self.trial.best -= 0.1 * abs(self.trial.best)  # The worst of many episodes is lower.
        return due

    def learn_from(self, batch: Batch, clock: Clock) -> Metrics:
        number = clock.gradient_steps + 1
        metrics = self.update(batch, with_actor=number % self.policy_delay == 0)
        if number % self.target_update_interval == 0:
            self.next_generation()
        return metrics

    def next_generation(self) -> None:
        """Copy the networks into their targets, and then the live embeddings into the networks."""
        self.actor_target.follow(1.0)
        self.critic_target.follow(1.0)
        self._head.embed.load_state_dict(self.embed_state.state_dict())
        self.critic.embed.load_state_dict(self.embed_action.state_dict())
        self.critic.clip_range.copy_(self.critic.seen_range)

    def update(self, batch: Batch[Tensor], with_actor: bool) -> Metrics:
        embedding_loss = self.embedding_loss(batch)
        self.embedding_optimizer.step(embedding_loss)
        critic_loss, metrics = self.critic_loss(batch)
        self.critic_optimizer.step(critic_loss)
        if with_actor:
            metrics["loss/actor"] = self.actor_loss(batch)
            self.actor_optimizer.step(metrics["loss/actor"])
        return metrics | {"loss/embedding": embedding_loss}

    def embedding_loss(self, batch: Batch[Tensor]) -> Tensor:
        """E[(g(f(s), a) − f(s′))²], with no gradient through f(s′)."""
        with torch.no_grad():
            state = self.actor.features(batch.obs)
            next_z = self.embed_state(self.actor.features(batch.next_obs))
        w = self.embed_action(torch.cat([self.embed_state(state), batch.action], 1))
        return F.mse_loss(w, next_z)

    def critic_loss(self, batch: Batch[Tensor]) -> tuple[Tensor, Metrics]:
        """Σᵢ E[Huber(Qᵢ(s, a) − y)], where y = r + γ clip(minᵢ Q′ᵢ(s′, π′(s′) + clipped noise))."""
        with torch.no_grad():
            noise = self.target_policy_noise * torch.randn_like(batch.action)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_action = (self.actor_target(batch.next_obs) + noise).clamp(-1, 1)
            next_z = embedding(self.actor_target.network, batch.next_obs)
            next_q = self.critic_target(batch.next_obs, next_z, next_action).amin(0)
            y = batch.reward + batch.discount * next_q.clamp(*self.critic.clip_range)
            seen = self.critic.seen_range
            seen.copy_(torch.stack([seen[0].minimum(y.amin()), seen[1].maximum(y.amax())]))
        q = self.critic(batch.obs, embedding(self.actor, batch.obs), batch.action)
        loss = (batch.weight * F.huber_loss(q, y.expand_as(q), reduction="none").sum(0)).mean()
        return loss, critic_metrics(loss, q, y) | {"td_error": (q - y).abs().amax(0)}

    def actor_loss(self, batch: Batch[Tensor]) -> Tensor:
        """−E[the mean of Qᵢ(s, π(s))]."""
        z = embedding(self.actor, batch.obs)
        return -self.critic(batch.obs, z, self.actor(batch.obs)).mean()
