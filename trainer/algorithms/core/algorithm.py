"""What every algorithm is: a learner with a policy, and a ring of experience to learn from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from trainer.algorithms.core.clock import Clock
from trainer.algorithms.core.learner import Learner, Metrics, Setup, Sizes
from trainer.config.setting_types import FIXED, Fraction, Reference, Scheduled, convert
from trainer.envs.differences import FROM_DATA
from trainer.errors import ConfigError
from trainer.experience.ring import Experience
from trainer.networks.actions import (
    MAX_JOINT_ACTIONS,
    box_limits,
    choose_units,
    is_continuous,
    is_enumerable,
)
from trainer.networks.conventions import ActionUnits
from trainer.networks.encoders import Features, FeaturesWithState, has_large_images
from trainer.networks.heads import Head
from trainer.networks.layers import Activation
from trainer.networks.observations import Reader, image_order
from trainer.networks.policy import Policy

Recurrent = Annotated[bool | Literal["lstm", "gru"], FIXED]  # a kind of memory; True is an LSTM


class Algorithm(Learner):
    """The base of `OnPolicy` and `OffPolicy`: a learner with a policy and a ring of experience.

    Subclasses define `build`, `learn`, `update` and `cycle_steps`.
    """

    chosen_by: ClassVar[str] = "train_rl.algorithm"
    has_separable_parts: ClassVar[bool] = True  # whether `init_parts` may take some of its layers
    sees_state: ClassVar[bool] = False  # whether, in a game, its critic also gets the state
    shares_rewards: ClassVar[bool] = False  # whether a team's agents learn for their summed reward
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
    head_class: Annotated[Reference | None, FIXED] = None  # None is the algorithm's own
    share_encoder: Annotated[bool | None, FIXED] = None  # None: where there are images
    actor_keys: Annotated[Sequence[str | int] | None, FIXED] = None
    critic_keys: Annotated[Sequence[str | int] | None, FIXED] = None

    def build(self) -> None:
        """Make `self.policy`, and any critics, targets and optimisers."""
        raise NotImplementedError

    def learn(self, experience: Experience, clock: Clock) -> Metrics | None:
        """Run the Python loops around `update`. Called after each `cycle_steps` of collecting."""
        raise NotImplementedError

    @property
    def cycle_steps(self) -> int:
        """Vector steps between calls of `learn`."""
        raise NotImplementedError

    @property
    def random_steps(self) -> int:
        """Environment steps of uniformly random actions at the start."""
        return 0

    @property
    def collecting_policy(self) -> Policy:
        """The policy that acts in training. `self.policy` is the one evaluated and exported."""
        return self.policy

    @classmethod
    def needed_info_keys(cls, settings: Mapping[str, Any]) -> Sequence[str]:
        """What it adds to `train_rl.info_keys`, when it is built with these settings."""
        return ()

    def make_experience(self) -> Experience:
        """The ring that the run collects into."""
        return self.make_ring(self.cycle_steps, "n_steps")

    def prepare(self, clock: Clock) -> None:
        """Set exploration, or whatever else follows the clock. Called before each cycle."""

    def require_actions(self, continuous: bool = False, discrete: bool = False) -> None:
        """Refuse an environment whose kind of actions is not one of those set to True."""
        spec = self.spec
        if (continuous and is_continuous(spec)) or (discrete and is_enumerable(spec)):
            return
        kinds = []
        if continuous:
            kinds.append("Box actions")
        if discrete:
            kinds.append(f"discrete actions (up to {MAX_JOINT_ACTIONS} combinations)")
        if self.setup.clock.offline:
            others = "@BC, @CQL or @IQL" if is_continuous(spec) or is_enumerable(spec) else "@BC"
        elif is_continuous(spec):
            others = "@SAC, @TD3 or @PPO"
        elif is_enumerable(spec):
            others = "@DQN, @SAC or @PPO"
        else:
            others = "@PPO or @A2C"
        source = "this environment"
        if spec.description.get(FROM_DATA):
            source = "the dataset"
            if continuous:
                others += ", or if the actions are amounts and not choices, store them as floats"
        self.refuse(
            f"needs {' or '.join(kinds)}, and {source} has {spec.action_space}. Use {others}"
        )

    def make_policy(
        self,
        head: str | Callable[..., Head],
        memory: tuple[bool | str, int] | None = None,
        *,
        layer_norm: bool = False,
        batch_norm: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Policy:
        """A new network for `self.policy`, shaped by the settings.

        `head` is the name of one of ours or a subclass of `Head`, and the setting `head_class`
        replaces it. `options` go to the head, but `hidden_sizes` replaces that setting.
        `memory` is a `Recurrent` setting and a size. `layer_norm` normalises the hidden layers, and
        `batch_norm` holds the `momentum`, `eps` and `warmup` of a renormalisation around each.
        """
        kind, size = memory or (False, 0)
        hidden_sizes = options.pop("hidden_sizes", self.hidden_sizes)
        if self.head_class is not None:
            head = convert(self.head_class, Reference, f"{type(self).__name__}.head_class")
        units = self.setup.conventions.action_units
        if units is None or len(units) not in (0, len(box_limits(self.spec))):
            units = self.new_action_units()
        return Policy(
            self.spec,
            head,
            options,
            hidden_sizes,
            self.activation,
            normalize=self.setup.normalize_observations,
            keys=self.actor_keys,
            memory=(kind if isinstance(kind, str) else "lstm", size) if kind else None,
            encoder=self.encoder,
            convolves_planes=self.setup.conventions.convolves_planes,
            action_units=units,
            layer_norm=layer_norm,
            batch_norm=batch_norm,
        )

    def new_action_units(self) -> ActionUnits:
        """The units for the actions of a `GaussianHead`, in a run that inherits none."""
        return choose_units(self.spec)

    def critic_features(self, actor_trains_shared: bool = False) -> Features:
        """The critic's encoder: the policy's if they share one, which the critic then trains."""
        planes = self.setup.conventions.convolves_planes
        reader = Reader(self.spec, self.policy.normalizer, self.critic_keys, planes)
        if self.spec.states:
            if self.share_encoder:
                self.refuse("has a critic that sees the state, so it cannot share", "share_encoder")
            return FeaturesWithState(reader, self.encoder, self.spec)
        same_input = reader.names == self.policy.features.reader.names
        shares = self.share_encoder
        if shares is None:
            shares = same_input and has_large_images(reader.space, planes)
        if not shares:
            return Features(reader, self.encoder)
        if not same_input:
            self.refuse("cannot share an encoder between different actor_keys and critic_keys")
        self.policy.trains_encoder = actor_trains_shared
        return self.policy.features

    @property
    def critic_sizes(self) -> Sequence[int]:
        """The widths of a critic's hidden layers."""
        return self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes

    def make_ring(self, steps: int, sized_by: str, on_disk: bool | None = None) -> Experience:
        """A ring of `steps` vector steps. `sized_by` is the setting to lower if it is too large.

        `on_disk` is None for an algorithm that has no `storage` setting.
        """
        spec = self.spec
        images = [leaf.name for leaf in spec.observations if image_order(leaf, stacked=True)]
        collects = not self.setup.clock.offline
        try:
            return Experience(
                self.policy.stored_layout(),
                self.policy.head.packed.layout,
                self.n_envs,
                steps,
                stacked=images if spec.stacked else (),
                folder=self.setup.folder if on_disk else None,
                info_keys=self.setup.info_keys if collects else (),
                extras=self.policy.head.extras if collects else None,
            )
        except ConfigError as error:
            name = type(self).__name__
            advice = f"Lower {name}.{sized_by}"
            if on_disk is False:
                advice += f", or map it to disk with {name}.storage = 'disk'"
            raise ConfigError(f"{error.message} {advice}.", f"{name}.{sized_by}") from None
