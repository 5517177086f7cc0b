"""Build an agent: its algorithm, its ring, its statistics and its bonus."""

import contextlib
from collections.abc import Iterator

import torch
from absl import logging

from trainer.algorithms.core.learner import Setup
from trainer.errors import ConfigError
from trainer.networks.encoders import DefaultEncoder, Features
from trainer.networks.policy import Policy
from trainer.run import generators, hardware, sizes
from trainer.run.agent import Agent
from trainer.run.bonus import make_bonus
from trainer.run.normalization import Normalization
from trainer.run.process_modes import UsersSide, current_modes, users_side
from trainer.run.settings import Settings
from trainer.run.training_data import TrainingData
from trainer.system.seeds import NETWORKS, derive_seed


def build_agent(settings: Settings, setup: Setup, data: TrainingData | None) -> Agent:
    generators.seed(derive_seed(setup.seed, NETWORKS))
    with _making_networks(setup), contextlib.chdir(users_side().modes["folder"] or "."):
        algorithm = settings.algorithm(setup)
    if not isinstance(getattr(algorithm, "policy", None), Policy):
        algorithm.refuse(
            "must set `self.policy = self.make_policy(head)` in `build`. A network of your own "
            "goes in as its `encoder` or its head"
        )
    sizes.require_room_for_a_batch(algorithm)
    experience = data.load(algorithm) if data else algorithm.make_experience()
    hardware.set_eager_threads(settings, algorithm.policy)
    normalization = Normalization(algorithm, experience, settings.normalize_rewards)
    with _making_networks(setup):
        bonus = make_bonus(settings, algorithm, experience)
    agent = Agent(algorithm, experience, normalization, bonus)
    _warn_of_idle_encoders(agent)
    return agent


@contextlib.contextmanager
def _making_networks(setup: Setup) -> Iterator[None]:
    """A block that makes networks, maybe the user's, and leaves the process as it found it."""
    seed = torch.initial_seed()
    side = UsersSide(current_modes())
    try:
        with side, sizes.WeightLimit(setup.accelerator.device):
            yield
    finally:
        if side.modes["dtype"] != torch.float32:
            raise ConfigError(
                f"A network sets torch's default dtype to {side.modes['dtype']} as it is made, and "
                "the trainer works in float32. Give the dtype to the layers that need it."
            )
    if torch.initial_seed() != seed:
        logging.warning(
            "A network seeds torch as it is made, so its first weights do not follow "
            "train_rl.seed. All that is drawn later does."
        )
        torch.manual_seed(derive_seed(seed, NETWORKS))


def _warn_of_idle_encoders(agent: Agent) -> None:
    """Say so if a convolutional encoder that was asked for convolves nothing."""
    for learner in agent.learners:
        found = [part for part in learner.modules() if isinstance(part, Features)]
        asked_for = [part for part in found if type(part.encoder) is not DefaultEncoder]
        if not asked_for or not all(part.is_only_flattened for part in asked_for):
            continue
        if learner.setup.conventions.convolves_planes:
            reason = "nothing in it has a height and a width"
        else:
            reason = "this run's weights were trained that way. A new run convolves boards too"
        logging.warning(
            "%s's encoder %s only flattens the observation, %s: %s.",
            type(learner).__name__,
            type(asked_for[0].encoder).__name__,
            " ".join(str(asked_for[0].reader.space).split()),
            reason,
        )
