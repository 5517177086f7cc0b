"""Multi-agent PPO (Yu et al., 2022): each agent acts on its own view, and the critic sees more."""

from typing import ClassVar

from trainer import PPO, configurable


@configurable()
class MAPPO(PPO):
    """Multi-agent PPO (Yu et al., 2022): PPO for a team, with a critic that sees the whole game.

    The policy gets an agent's own observation. The critic gets that too, and the environment's
    `state()`, or if there is none the observations of the whole team. Only training needs them.

    Choose it with `train_rl.algorithm = @MAPPO`. Its settings are PPO's, bound as `MAPPO.n_steps`.
    """

    sees_state: ClassVar[bool] = True

    def build(self) -> None:
        if not self.spec.is_of_a_team:
            self.refuse("is for a PettingZoo environment, and this one has one agent. Use @PPO")
        super().build()
