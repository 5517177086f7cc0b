"""What every algorithm is: a learner with a policy, and a ring of experience to learn from."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import numpy as np

from trainer.algorithms.core.learner import Clock, Learner, Metrics, Setup, Sizes
from trainer.config.setting_types import FIXED, Fraction, Reference, Scheduled
from trainer.errors import ConfigError
from trainer.experience.ring import Experience
from trainer.networks.encoders import Features, has_large_images
from trainer.networks.layers import Activation
from trainer.networks.memory import MEMORY
from trainer.networks.observations import Reader, image_order
from trainer.networks.policy import Policy


class Algorithm(Learner):
    """Subclasses define `build`, `learn`, `update` and `cycle_steps`."""

    chosen_by: ClassVar[str] = "train_rl.algorithm"
    policy: Policy = dataclasses.field(init=False)  # `build` makes it

    setup: Setup = dataclasses.field(kw_only=False)
    gamma: Annotated[Fraction, FIXED] = 0.99
    learning_rate: Scheduled = 3e-4
    optimizer_class: Annotated[Reference | None, FIXED] = None  # None is trainer.Optimizer
    optimizer_kwargs: Annotated[dict | None, FIXED] = None
    hidden_sizes: Sizes = (64, 64)
    critic_hidden_sizes: Sizes | None = None
    activation: Annotated[Activation, FIXED] = "tanh"
    encoder: Annotated[Reference | None, FIXED] = None
    share_encoder: Annotated[bool | None, FIXED] = None  # None: where there are images
    actor_keys: Annotated[Sequence[str | int] | None, FIXED] = None
    critic_keys: Annotated[Sequence[str | int] | None, FIXED] = None

    def build(self) -> None:
        """Make `self.policy`, and any critics, targets and optimisers."""
        raise NotImplementedError

    def learn(self, experience: Experience, clock: Clock) -> Metrics | None:
        """Called after each `cycle_steps` of collecting: the Python loops around `update`."""
        raise NotImplementedError

    @property
    def cycle_steps(self) -> int:
        """Vector steps between calls of `learn`."""
        raise NotImplementedError

    @property
    def random_steps(self) -> int:
        """Environment steps of uniformly random actions at the start."""
        return 0

    def make_experience(self) -> Experience:
        return self.make_ring(self.cycle_steps, "n_steps")

    def prepare(self, clock: Clock) -> None:
        """Called before each cycle of collecting, to set exploration."""

    def make_policy(
        self, head: str, memory: tuple[str, int] | None = None, **options: Any
    ) -> Policy:
        sizes = options.pop("hidden_sizes", self.hidden_sizes)
        normalize, keys = self.setup.normalize_observations, self.actor_keys
        return Policy(
            self.spec, head, options, sizes, self.activation, normalize, keys, memory, self.encoder
        )

    def critic_features(self, actor_trains_shared: bool = False) -> Features:
        """The critic's encoder: the policy's if they share one, which the critic then trains."""
        reader = Reader(self.spec, self.policy.normalizer, self.critic_keys)
        same_input = reader.names == self.policy.features.reader.names
        if self.share_encoder and not same_input:
            self.refuse("cannot share an encoder between different actor_keys and critic_keys")
        if self.share_encoder or (
            self.share_encoder is None and same_input and has_large_images(reader.space)
        ):
            self.policy.trains_encoder = actor_trains_shared
            return self.policy.features
        return Features(reader, self.encoder)

    @property
    def critic_sizes(self) -> Sequence[int]:
        return self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes

    def make_ring(self, steps: int, sized_by: str, on_disk: bool = False) -> Experience:
        """Room for `steps` vector steps. `sized_by` is the setting to lower if there is none."""
        spec, layout = self.spec, self.spec.observation_layout()
        if memory := self.policy.memory:
            layout[MEMORY] = (memory.state_size,), np.dtype(np.float32)
        stacked = [
            leaf.name for leaf in spec.observations if spec.stacked and image_order(leaf, True)
        ]
        action, folder = self.policy.head.packed.layout, self.setup.folder if on_disk else None
        try:
            return Experience(layout, action, self.n_envs, steps, stacked, folder)
        except ConfigError as error:
            name = type(self).__name__
            disk = f", or map it to disk with {name}.storage = 'disk'"
            advice = f"Lower {name}.{sized_by}" + disk * (getattr(self, "storage", "") == "memory")
            raise ConfigError(f"{error.message} {advice}.", f"{name}.{sized_by}") from None
