"""The intrinsic curiosity module (Pathak et al., 2017)."""

import torch
from torch import Tensor, nn

from trainer.algorithms.core.learner import Metrics, configurable
from trainer.config.setting_types import Fraction
from trainer.curiosity.base import Steps
from trainer.curiosity.surprise import Surprise
from trainer.envs.spec import EnvSpec
from trainer.networks.actions import Clipped


@configurable()
class ICM(Surprise):
    """The intrinsic curiosity module (Pathak et al., 2017), a bonus for surprising outcomes.

    It learns features by guessing the action between two observations, and the bonus is its error
    in predicting the next features. Choose it with `train_rl.curiosity = @ICM`. docs/curiosity.md
    lists its settings.
    """

    beta: Fraction = 0.2  # the forward loss's share

    def build(self) -> None:
        super().build()
        self.embedding = self.make_embedding()
        self.code = ActionCode(self.spec)
        self.inverse_model = self.make_mlp(2 * self.embedding_size, self.code.size)
        self.forward_model = self.make_mlp(
            self.embedding_size + self.code.size, self.embedding_size
        )
        self.optimizer = self.make_optimizer(self.parameters())

    def error(self, steps: Steps) -> Tensor:
        return self._forward_error(*self._encode(steps))

    def update(self, batch: Steps) -> Metrics:
        """(1 − β) L_I + β L_F. Only L_I shapes the features, which L_F would make constant."""
        now, action, later = self._encode(batch)
        inverse_loss = self.code.loss(self.inverse_model(torch.cat([now, later], 1)), action)
        forward_loss = self._forward_error(now.detach(), action, later.detach()).mean()
        self.optimizer.step((1 - self.beta) * inverse_loss + self.beta * forward_loss)
        return {"curiosity/inverse_loss": inverse_loss, "curiosity/forward_loss": forward_loss}

    def _encode(self, steps: Steps) -> tuple[Tensor, Tensor, Tensor]:
        return self.embedding(steps.obs), self.code(steps.action), self.embedding(steps.next_obs)

    def _forward_error(self, now: Tensor, action: Tensor, later: Tensor) -> Tensor:
        """½ ‖φ̂(s′) − φ(s′)‖²."""
        return (self.forward_model(torch.cat([now, action], 1)) - later).square().sum(1) / 2


class ActionCode(nn.Module):
    """An action as the environment got it, with each discrete entry one-hot."""

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.clip = Clipped(spec)
        self._parts: list[tuple[int, bool]] = []  # each one's width, and whether it is discrete
        for leaf in spec.actions:
            if leaf.kind == "discrete":
                self._parts += [(count, True) for count in leaf.counts]
            else:
                self._parts.append((leaf.size, False))
        self.size = sum(width for width, _ in self._parts)

    def forward(self, action: Tensor) -> Tensor:
        packed = self.clip(action.reshape(len(action), -1).float())
        entries = packed.split([1 if discrete else width for width, discrete in self._parts], 1)
        codes = [
            (entry == torch.arange(width, device=entry.device)).float() if discrete else entry
            for entry, (width, discrete) in zip(entries, self._parts, strict=True)
        ]
        return torch.cat(codes, 1)

    def loss(self, predicted: Tensor, code: Tensor) -> Tensor:
        """The negative log-likelihood: cross-entropy, or half the squared error of a Box."""
        widths = [width for width, _ in self._parts]
        parts = zip(predicted.split(widths, 1), code.split(widths, 1), self._parts, strict=True)
        terms = [
            -true * guess.log_softmax(1) if discrete else (guess - true).square() / 2
            for guess, true, (_, discrete) in parts
        ]
        return torch.cat(terms, 1).sum(1).mean()
