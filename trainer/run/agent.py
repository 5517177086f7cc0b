"""The side of a run that learns."""

import torch

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.learner import Learner, Metrics
from trainer.algorithms.core.state import AlgorithmState
from trainer.errors import ConfigError, RunError
from trainer.experience.ring import Experience
from trainer.run import fit
from trainer.run.bonus import Bonus
from trainer.run.critics import Critics, critics_of, describe_critics
from trainer.run.normalization import Normalization
from trainer.storage.archives import same_content
from trainer.storage.checkpoints import Archives


class Agent:
    """An algorithm with its ring, its statistics and its bonus. It knows no environment.

    In each cycle it is told to `prepare`, and once the ring has the new steps, `before_learning`,
    `learn` and `after_learning`. Only `learn` may run beside the collecting of further steps.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        experience: Experience,
        normalization: Normalization,
        bonus: Bonus,
    ) -> None:
        self.algorithm = algorithm
        self.experience = experience
        self.normalization = normalization
        self.bonus = bonus
        self.clock = algorithm.setup.clock
        self.means = algorithm.setup.means  # of the current epoch, by tag
        self.algorithm_state = AlgorithmState(algorithm)
        self._scheduled: dict[str, float] = {}

    @property
    def learners(self) -> tuple[Learner, ...]:
        """The algorithm, and the bonus's learner if there is one."""
        return self.algorithm, *self.bonus.learners

    @property
    def weight_count(self) -> int:
        """How many numbers the algorithm trains."""
        return sum(p.numel() for p in self.algorithm.parameters() if p.requires_grad)

    def critics(self) -> Critics:
        """The algorithm's value functions, as they are now."""
        return critics_of(self.algorithm, self.normalization.reward_scale)

    def prepare(self) -> None:
        """Set the schedules and the exploration for the coming cycle."""
        self._scheduled = self.algorithm.set_schedules(self.clock)
        self.algorithm.prepare(self.clock)

    def before_learning(self) -> None:
        """Count the new steps, and settle their rewards."""
        self.clock.env_steps = self.experience.collected
        self.bonus.add_to_rewards()
        self.normalization.before_learning()

    def learn(self) -> Metrics:
        return self.algorithm.learn(self.experience, self.clock) or {}

    def after_learning(self, metrics: Metrics) -> None:
        """Move the statistics of observations, and log what `learn` returned."""
        self.normalization.after_learning()
        for name, value in self._scheduled.items():
            self.means.add(f"diagnostics/{name}", value)
        for tag, value in metrics.items():
            self.means.add(tag, float(value))

    def require_finite_weights(self, step: int) -> None:
        for name, tensor in self.algorithm.state_dict().items():
            if not torch.isfinite(tensor).all():
                raise RunError(
                    f"{name} holds NaN or an infinity at step {step:,}, so no checkpoint is "
                    "written. Try a lower learning_rate, or normalisation."
                )

    def differs_from(self, archives: Archives) -> bool:
        """Whether the algorithm is not as it was saved."""
        saved = archives["training"]["algorithm"]
        return not same_content(self.algorithm_state.state_dict(), saved)

    def state_dict(self) -> Archives:
        """Everything but the ring, whose rows are saved in segments."""
        policy = self.algorithm.policy
        return {
            "policy": {
                "description": policy.describe(),
                "weights": policy.state_dict(),
                "wrapper_statistics": policy.wrapper_statistics,
                "critics": describe_critics(self.algorithm, self.normalization.reward_scale),
            },
            "training": {
                "algorithm": self.algorithm_state.state_dict(),
                "normalization": self.normalization.state_dict(),
                "means": self.means.state_dict(),
            },
            **self.bonus.state_dict(),
        }

    def load_state_dict(self, archives: Archives) -> None:
        folder, training = self.algorithm.setup.folder, archives["training"]
        differences = fit.policy_differences(self.algorithm.policy, archives["policy"])
        fit.require_fit(differences, f"The run in {folder} cannot resume")
        try:
            self.algorithm_state.load_state_dict(training["algorithm"])
        except RuntimeError as error:
            raise ConfigError(f"The networks do not fit the run in {folder}. {error}") from None
        self.normalization.load_state_dict(training["normalization"])
        self.means.load_state_dict(training["means"])
        self.bonus.load_state_dict(archives)
