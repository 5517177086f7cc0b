"""What the rules judge: plain figures of a run, measured without changing it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from trainer.algorithms.core.algorithm import Algorithm
from trainer.algorithms.core.on_policy import OnPolicy
from trainer.envs.vector.adapter import VectorAdapter
from trainer.experience.ring import Experience
from trainer.networks.actions import NO_REAL_LIMIT, Scaled, box_limits, is_continuous
from trainer.networks.encoders import BUILT_IN
from trainer.networks.heads import GaussianHead
from trainer.networks.observations import image_order
from trainer.run.live_run import LiveRun

_MOST_REWARDS = 16_384  # the latest, which are all read
_MOST_ROWS = 512  # of those, whose observations and actions are read
_MOST_VALUES = 1 << 16  # in those rows of one leaf
_NEAR_LIMIT = 0.05  # of an entry's range
# The algorithm's settings that a rule may blame.
_SETTINGS = (
    "gamma",
    "learning_rate",
    "ent_coef",
    "vf_coef",
    "baseline",
    "log_std_init",
    "recurrent",
    "train_freq",
    "gradient_steps",
    "updates_per_step",
)


@dataclasses.dataclass
class Symptoms:
    """An online run's settings, and figures of its latest steps. It can be stored as JSON.

    A figure is None where it does not apply, or nothing has been collected yet.
    """

    algorithm: str  # its name in gin
    is_on_policy: bool
    settings: dict[str, Any]  # `_SETTINGS`, with schedules at their values and None if it lacks one
    default_learning_rate: float | None
    normalizes_observations: bool
    normalizes_rewards: bool
    has_bonus: bool
    can_use_hindsight: bool  # It has goals, and no sampler yet.
    wrappers: str | None  # as gin text; None where a time limit cannot be added
    n_envs: int
    cycle_size: int  # in environment steps
    steps: int
    total_steps: int
    metrics: dict[str, float]  # of the latest epoch
    first_returns: list[float] | None  # of the untrained policy's episodes

    rows: int = 0  # the latest steps that the figures below describe
    largest_input: str | None = None  # the entry of an observation with the largest mean square
    input_size: float | None = None  # the root of that
    input_peak: float | None = None  # and its largest magnitude
    input_spread: float | None = None  # the largest deviation of any entry, if all are Boxes
    observations_vary: bool | None = None
    reward_mean: float | None = None
    reward_deviation: float | None = None
    reward_peak: float | None = None
    share_rewarded: float | None = None
    entropy_share: float | None = None  # of the largest that discrete actions can have
    deviation: float | None = None  # of a Gaussian with the policy's entropy, in the head's units
    share_at_one_limit: float | None = None  # the highest among the entries of a Box action
    share_at_either_limit: float | None = None
    has_unfitted_actions: bool = False  # Its Gaussian starts outside their range.


def measure(run: LiveRun, metrics: Mapping[str, float], wrappers: str) -> Symptoms:
    """The symptoms of an online run. `wrappers` is the text of `train_rl.wrappers`."""
    algorithm, experience = run.agent.algorithm, run.agent.experience
    first_returns = None if run.settings.init_from else run.cycle.first_returns
    default_rate = type(algorithm).learning_rate
    paths = {leaf.path[:1] for leaf in algorithm.spec.observations}
    has_goals = {("achieved_goal",), ("desired_goal",)} <= paths
    takes_a_sampler = getattr(algorithm, "sampler", True) is None and not algorithm.policy.memory
    symptoms = Symptoms(
        algorithm=type(algorithm).__name__,
        is_on_policy=isinstance(algorithm, OnPolicy),
        settings={name: _plain(getattr(algorithm, name, None)) for name in _SETTINGS},
        default_learning_rate=default_rate if isinstance(default_rate, float) else None,
        normalizes_observations=algorithm.setup.normalize_observations,
        normalizes_rewards=run.settings.normalize_rewards,
        has_bonus=bool(run.agent.bonus.learners),
        can_use_hindsight=has_goals and takes_a_sampler,
        wrappers=None if isinstance(run.cycle.envs, VectorAdapter) else wrappers,
        n_envs=algorithm.n_envs,
        cycle_size=run.cycle.size,
        steps=run.clock.steps,
        total_steps=run.clock.total_steps,
        metrics={tag: x for tag, x in metrics.items() if not tag.startswith("timing/")},
        first_returns=None if first_returns is None else list(first_returns),
    )
    latest = _latest_transitions(experience, run.clock.epoch_size)
    if len(latest):
        sample = latest[np.linspace(0, len(latest) - 1, min(len(latest), _MOST_ROWS)).astype(int)]
        symptoms.rows = len(latest)
        _add_rewards(symptoms, experience.column("reward", latest).astype(np.float64))
        _add_observations(symptoms, algorithm, experience, sample)
        _add_actions(symptoms, algorithm, experience.column("action", sample))
    if (entropy := metrics.get("diagnostics/entropy")) is not None:
        _add_entropy(symptoms, algorithm, entropy)
    return symptoms


def _plain(setting: Any) -> Any:
    """A number, a flag or a word. A user's algorithm may mean anything else by the same name."""
    if isinstance(setting, Tensor) and setting.numel() == 1:
        return setting.item()
    return setting if isinstance(setting, int | float | str) else None


def _latest_transitions(experience: Experience, epoch_size: int) -> np.ndarray:
    """The indices of the epoch's last steps, as far as the ring still holds them."""
    count = min(epoch_size, experience.collected, len(experience), _MOST_REWARDS)
    indices = np.arange(experience.end - count, experience.end)
    return indices[~experience.column("skipped", indices)]


def _add_rewards(symptoms: Symptoms, rewards: np.ndarray) -> None:
    symptoms.reward_mean = float(rewards.mean())
    symptoms.reward_deviation = float((rewards - rewards[0]).std())  # exactly 0 if all are equal
    symptoms.reward_peak = float(np.abs(rewards).max())
    symptoms.share_rewarded = float((rewards != 0).mean())


def _add_observations(
    symptoms: Symptoms, algorithm: Algorithm, experience: Experience, sample: np.ndarray
) -> None:
    spec, features = algorithm.spec, algorithm.policy.features
    leaves = [x for x in spec.observations if x.size and x.name in features.reader.names]
    # Only these are normalised, and a user's encoder may well scale its input itself.
    boxes = [x for x in leaves if x.kind == "box" and image_order(x, spec.stacked) is None]
    if type(features.encoder) not in BUILT_IN.values():
        boxes = []
    spread = 0.0
    for leaf in leaves:
        count = min(max(_MOST_VALUES // leaf.size, 4), len(sample))
        rows = experience.column(leaf.name, sample[:: len(sample) // count])
        rows = rows.reshape(len(rows), -1)
        symptoms.observations_vary = bool(symptoms.observations_vary or (rows != rows[0]).any())
        if leaf not in boxes:
            continue
        values = rows.astype(np.float64)
        sizes = np.sqrt(np.square(values).mean(0))
        entry = int(sizes.argmax())
        spread = max(spread, float(values.std(0).max()))
        if symptoms.input_size is None or sizes[entry] > symptoms.input_size:
            place = ", ".join(map(str, np.unravel_index(entry, leaf.shape)))
            symptoms.largest_input = f"{leaf.name}[{place}]" if place else leaf.name
            symptoms.input_size = float(sizes[entry])
            symptoms.input_peak = float(np.abs(values[:, entry]).max())
    if len(boxes) == len(leaves):
        symptoms.input_spread = spread


def _add_actions(symptoms: Symptoms, algorithm: Algorithm, actions: np.ndarray) -> None:
    spec, head = algorithm.spec, algorithm.policy.head
    is_box = np.concatenate([np.full(leaf.size, leaf.kind == "box") for leaf in spec.actions])
    if not is_box.any():
        return
    low, high = np.array(box_limits(spec)).T
    has_range = (low < high) & (high - low < NO_REAL_LIMIT)
    if not has_range.any():
        return
    low, high = low[has_range], high[has_range]
    values = actions[:, is_box][:, has_range]
    shares = (values + 1) / 2 if isinstance(head.packed, Scaled) else (values - low) / (high - low)
    at_low, at_high = (shares < _NEAR_LIMIT).mean(0), (shares > 1 - _NEAR_LIMIT).mean(0)
    symptoms.share_at_one_limit = float(np.maximum(at_low, at_high).max())
    symptoms.share_at_either_limit = float((at_low + at_high).max())
    if isinstance(head, GaussianHead) and not head.is_rescaled:
        symptoms.has_unfitted_actions = bool(((low > 0) | (high < 0) | (high - low < 0.2)).any())


def _add_entropy(symptoms: Symptoms, algorithm: Algorithm, entropy: float) -> None:
    spec, head = algorithm.spec, algorithm.policy.head
    if len(spec.choices) == spec.action_size:
        if largest := sum(map(math.log, spec.choices)):
            symptoms.entropy_share = entropy / largest
    elif is_continuous(spec) and (
        isinstance(head, GaussianHead) or isinstance(head.packed, Scaled)
    ):
        log_deviation = entropy / spec.action_size - 0.5 * math.log(math.tau * math.e)
        if isinstance(head, GaussianHead) and head.is_rescaled:
            log_deviation -= head.unit.log().mean().item()
        symptoms.deviation = math.exp(min(log_deviation, 100))
