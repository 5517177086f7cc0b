"""Each piece of advice: the symptoms that call for it, its words, and its gin lines.

Wrong advice costs more than none, so every limit lies well beyond what healthy runs show. Low
entropy, a poor critic and actions at a limit are all usual in a solved task, so they count only
while the return is no better than the untrained policy's. `benchmarks.advice` checks the limits.
"""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from trainer.advice.symptoms import Symptoms

_LARGE_INPUT, _SMALL_SPREAD = 25.0, 0.005
# A loss that adds the critic's error to the policy's suffers from large returns much sooner.
_LARGE_RETURN_ON_POLICY, _LARGE_RETURN_OFF_POLICY, _SMALL_RETURN = 500.0, 10_000.0, 0.05
_LARGE_VALUE_LOSS = 1e4
_LONGEST_HORIZON = 100  # steps; beyond it, large returns come from gamma and not from the rewards
_FEW_UPDATES = 0.25  # of the published number
_LOW_EXPLAINED_VARIANCE = 0.05
_EXPLAINED_BY_CHANCE = 0.5  # An untrained critic explains some, as its values are in its targets.
_LOW_ENTROPY_SHARE, _LOW_DEVIATION = 0.03, 0.02
_STUCK_SHARE = 0.9
_NOISY_STUCK_SHARE = 0.75  # TD3's noise takes a sixth of its actions away from the limit
_LEAST_FIRST_RETURNS = 8
# A better return exceeds the mean of the first ones by so many of their deviations, and by so many
# standard errors.
_GAIN, _STANDARD_ERRORS = 0.35, 2
_HIGH_RATE, _LOW_RATE = 10, 0.01  # times the algorithm's default
_TIME_LIMIT = 1000

_NORMALIZE_OBSERVATIONS = "train_rl.normalize_observations = True"
_NORMALIZE_REWARDS = "train_rl.normalize_rewards = True"
_NO_BETTER = "and the return is no better than at the start"


class Finding(NamedTuple):
    """What is wrong, in a sentence or two, and the gin lines that should mend it."""

    problem: str
    lines: list[str]
    needs_new_run: bool = False  # A run cannot resume with those lines.


class Rule(NamedTuple):
    """One kind of trouble.

    Attributes:
        name: What TensorBoard files it under. A run is told of each name once.
        judge: Gives a finding if the latest epoch shows the trouble.
        patience: For how many steps on end it must show. None is not at all.
        from_start: Whether it must have shown in every epoch. A run that has learned its task may
            well end up in a state that would be wrong at the start.
    """

    name: str
    judge: Callable[[Symptoms], Finding | None]
    patience: Callable[[Symptoms], float] | None = None
    from_start: bool = False


def few_updates(s: Symptoms) -> Finding | None:
    steps, freq = s.settings["gradient_steps"], s.settings["train_freq"]
    published = s.settings["updates_per_step"]
    if not published or not isinstance(steps, int) or steps <= 0:
        return None
    rate = steps / (freq * s.n_envs)
    if rate > _FEW_UPDATES * published:
        return None
    problem = (
        f"{s.algorithm} makes {rate:.3g} updates for each environment step, and was published with "
        f"{published:g}, so it needs more steps to learn."
    )
    if rate * s.n_envs <= _FEW_UPDATES * published:
        return Finding(problem, [f"{s.algorithm}.gradient_steps = None"])
    problem += (
        f" A round of updates follows the steps of all {s.n_envs} environments, and settings such "
        "as the RL Zoo's are for one."
    )
    return Finding(problem, [f"{s.algorithm}.gradient_steps = {steps * s.n_envs}"])


def large_observations(s: Symptoms) -> Finding | None:
    if s.normalizes_observations or s.input_size is None or s.input_size < _LARGE_INPUT:
        return None
    problem = (
        f"Observations are badly scaled: {s.largest_input} reaches {_figure(s.input_peak)}, and "
        "networks learn from inputs of about 1."
    )
    return Finding(problem, [_NORMALIZE_OBSERVATIONS], needs_new_run=True)


def small_observations(s: Symptoms) -> Finding | None:
    if s.normalizes_observations or not s.input_spread or s.input_spread > _SMALL_SPREAD:
        return None
    if (s.input_size or 0) > 10 * _SMALL_SPREAD:  # The agent may just not have moved yet.
        return None
    problem = (
        f"Observations are badly scaled: no entry varies by more than {_figure(s.input_spread)}, "
        "and networks learn from inputs of about 1."
    )
    return Finding(problem, [_NORMALIZE_OBSERVATIONS], needs_new_run=True)


def large_rewards(s: Symptoms) -> Finding | None:
    if s.normalizes_rewards or not s.rows:
        return None
    limit = _LARGE_RETURN_ON_POLICY if s.is_on_policy else _LARGE_RETURN_OFF_POLICY
    value_loss = s.metrics.get("loss/value", 0.0) if s.is_on_policy else 0.0
    if value_loss >= _LARGE_VALUE_LOSS:
        found = f"the value loss is {_figure(value_loss)}"
    elif _size_of_returns(s) >= limit:
        found = f"discounted returns are of the order of {_figure(_size_of_returns(s))}"
    else:
        return None
    problem = (
        f"Rewards are badly scaled: they reach {_figure(s.reward_peak)} in size and {found}, "
        "which is more than a critic learns well."
    )
    return Finding(problem, [_NORMALIZE_REWARDS], needs_new_run=True)


def small_rewards(s: Symptoms) -> Finding | None:
    is_dense = (s.share_rewarded or 0) >= 0.5  # Among sparse ones, a large one may yet come.
    if s.normalizes_rewards or s.has_bonus or not is_dense or _size_of_returns(s) > _SMALL_RETURN:
        return None
    may_be_a_cost_of_time = not s.reward_deviation and (s.reward_mean or 0) < 0  # until a prize
    if (s.reward_peak or 0) > _SMALL_RETURN / 10 or may_be_a_cost_of_time:
        return None
    problem = (
        f"Rewards are badly scaled: none is above {_figure(s.reward_peak)} in size, so they are "
        "lost in the errors of the critic."
    )
    return Finding(problem, [_NORMALIZE_REWARDS], needs_new_run=True)


def no_reward(s: Symptoms) -> Finding | None:
    if s.has_bonus or s.reward_deviation != 0 or s.first_returns is None:
        return None
    if _returns_show_a_reward(s) or s.has_unfitted_actions:  # Those are all clipped to one.
        return None
    problem = (
        f"No reward has been found in {s.steps:,} steps: every step paid "
        f"{_figure(s.reward_mean)}, so no action looks better than another. If the environment is "
        "right, the agent must explore."
    )
    if s.can_use_hindsight:
        return Finding(problem, [f"{s.algorithm}.sampler = @Hindsight"], needs_new_run=True)
    lines = [] if s.is_on_policy else ["train_rl.algorithm = @PPO"]
    return Finding(problem, [*lines, "train_rl.curiosity = @RND"], needs_new_run=True)


def no_finished_episode(s: Symptoms) -> Finding | None:
    if not s.rows or "train/episode_return" in s.metrics or s.wrappers is None:
        return None
    problem = (
        f"No episode has ended in {s.steps // s.n_envs:,} steps of each environment, so there is "
        "no return to report, and an agent that is stuck stays stuck. Give episodes a time limit."
    )
    limit = f"('gymnasium.wrappers:TimeLimit', {{'max_episode_steps': {_TIME_LIMIT}}})"
    wrappers = ", ".join(filter(None, [s.wrappers[1:-1], limit]))
    return Finding(problem, [f"train_rl.wrappers = [{wrappers}]"], needs_new_run=True)


def stuck_actions(s: Symptoms) -> Finding | None:
    if s.share_at_one_limit is None or s.share_at_either_limit is None or not _is_stalled(s):
        return None
    is_too_wide = (s.settings["log_std_init"] or 0) > 0
    if s.share_at_one_limit >= (_STUCK_SHARE if s.is_on_policy else _NOISY_STUCK_SHARE):
        share = s.share_at_one_limit
    elif s.share_at_either_limit >= _STUCK_SHARE and (is_too_wide or s.has_unfitted_actions):
        share = s.share_at_either_limit
    else:
        return None
    problem = f"Actions are stuck at a limit, {share:.0%} of the time, {_NO_BETTER}."
    if s.has_unfitted_actions and s.is_on_policy:
        return Finding(problem, [f"{s.algorithm}.rescale_actions = True"], needs_new_run=True)
    if is_too_wide:
        return Finding(problem, [f"{s.algorithm}.log_std_init = 0"], needs_new_run=True)
    lines = _scale_lines(s) or _rate_lines(s)
    rate = s.settings["learning_rate"]
    if not lines and rate and not no_reward(s):  # With no reward, an actor drifts at any rate.
        lines = [f"{s.algorithm}.learning_rate = {rate / 10:.3g}"]
    return Finding(problem, lines, needs_new_run=True) if lines else None


def collapsed_entropy(s: Symptoms) -> Finding | None:
    if s.entropy_share is not None and s.entropy_share < _LOW_ENTROPY_SHARE:
        found = f"it is {s.entropy_share:.1%} of the largest possible"
    elif s.deviation is not None and s.deviation < _LOW_DEVIATION:
        found = f"actions have a deviation of {_figure(s.deviation)}"
    else:
        return None
    ent_coef = s.settings["ent_coef"]
    if not _is_stalled(s) or not isinstance(ent_coef, int | float):  # A learned one is no cause.
        return None
    if not s.is_on_policy:
        lines = [f"{s.algorithm}.ent_coef = 'auto'"]
    elif s.deviation is not None and (s.settings["log_std_init"] or 0) < -2:
        lines = [f"{s.algorithm}.log_std_init = 0"]
    elif other_cause := _scale_lines(s) or _rate_lines(s):
        lines = other_cause
    else:
        lines = [f"{s.algorithm}.ent_coef = {max(10 * ent_coef, 0.01):.3g}"]
    problem = f"Entropy has collapsed, so the policy no longer explores: {found}, {_NO_BETTER}."
    return Finding(problem, lines, needs_new_run=True)


def useless_critic(s: Symptoms) -> Finding | None:
    explained = s.metrics.get("diagnostics/explained_variance")
    if explained is None or s.settings["baseline"] is False:
        return None
    if s.settings["vf_coef"] == 0 and explained <= _EXPLAINED_BY_CHANCE:
        problem = f"The critic is never trained, and its explained variance is {explained:.2f}."
        return Finding(problem, [f"{s.algorithm}.vf_coef = 0.5"])
    if explained > _LOW_EXPLAINED_VARIANCE:
        return None
    problem = f"The critic explains nothing: its explained variance stays at {explained:.2f}"
    has_signal = s.observations_vary and len(set(s.first_returns or ())) > 1
    if not has_signal or not _is_stalled(s):
        return None
    problem += f", {_NO_BETTER}."
    lines = _scale_lines(s) or _rate_lines(s)
    if not lines and not s.normalizes_rewards:
        lines = [_NORMALIZE_REWARDS]
    if not lines and s.settings["recurrent"] is False:
        problem += " If an observation leaves out what decides the reward, the agent needs memory."
        lines = [f"{s.algorithm}.recurrent = True"]
    return Finding(problem, lines, needs_new_run=True) if lines else None


def _is_stalled(s: Symptoms) -> bool:
    """Whether the return is known to be no better than the untrained policy's."""
    first, latest = s.first_returns or [], s.metrics.get("train/episode_return")
    if len(first) < _LEAST_FIRST_RETURNS or latest is None:
        return False
    mean = statistics.fmean(first)
    gain = max(_GAIN, _STANDARD_ERRORS / math.sqrt(len(first)))
    return latest <= mean + gain * statistics.pstdev(first) + 1e-6 * abs(mean)


def _returns_show_a_reward(s: Symptoms) -> bool:
    """Whether whole episodes hold something to learn from, though the latest rewards are equal."""
    returns = list(s.first_returns or ())
    if "train/episode_return" in s.metrics:
        returns.append(s.metrics["train/episode_return"])
    if not returns:
        return False
    if s.reward_mean:  # The lengths of episodes may tell them apart.
        return not math.isclose(min(returns), max(returns), rel_tol=1e-6)
    # Returns are the bare environment's, whose rewards a wrapper may have taken away.
    has_whole_episodes = s.rows >= 4 * s.metrics.get("train/episode_length", math.inf)
    are_taken_away = all(returns) and has_whole_episodes
    return any(returns) and not are_taken_away


def _size_of_returns(s: Symptoms) -> float:
    """The order of a discounted return, as if its rewards were drawn independently."""
    horizon = 1 / max(1 - s.settings["gamma"], 1 / _LONGEST_HORIZON)
    horizon = min(horizon, s.metrics.get("train/episode_length", horizon))
    return abs(s.reward_mean or 0) * horizon + (s.reward_deviation or 0) * math.sqrt(horizon)


def _scale_lines(s: Symptoms) -> list[str]:
    """The lines for bad scales, which are the likeliest cause of any other trouble."""
    findings = (large_observations(s), large_rewards(s))
    return [line for finding in findings if finding for line in finding.lines]


def _rate_lines(s: Symptoms) -> list[str]:
    """The line for a learning rate that is far from the algorithm's default, if it is."""
    rate, default = s.settings["learning_rate"], s.default_learning_rate
    if not rate or not default or _LOW_RATE < rate / default < _HIGH_RATE:
        return []
    return [f"{s.algorithm}.learning_rate = {default:g}"]


def _figure(value: float | None) -> str:
    value = value or 0.0
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _a_fifth_of_the_run(s: Symptoms) -> float:
    """But enough steps and cycles for an algorithm to get going, and no endless wait."""
    least = max(min(5000, s.total_steps / 2), 2000, 8 * s.cycle_size)
    return max(min(s.total_steps / 5, 100_000), least)


def _a_long_search(s: Symptoms) -> float:
    """Only the latest rewards are read, so some episodes must have ended to vouch for the rest."""
    if len(s.first_returns or ()) < _LEAST_FIRST_RETURNS:
        return math.inf
    return max(min(s.total_steps / 5, 100_000), min(20_000, s.total_steps), 2000)


def _a_long_episode(s: Symptoms) -> float:
    """10,000 steps of each environment, or all of a shorter run."""
    return max(min(10_000 * s.n_envs, s.total_steps), _TIME_LIMIT * s.n_envs + 1)


# Causes come before their effects, since no line is advised twice.
RULES = (
    Rule("updates", few_updates),
    Rule("observations", large_observations),
    Rule("observations", small_observations, from_start=True),
    Rule("rewards", large_rewards),
    Rule("rewards", small_rewards, from_start=True),
    Rule("no_reward", no_reward, _a_long_search, from_start=True),
    Rule("no_episode", no_finished_episode, _a_long_episode, from_start=True),
    Rule("actions", stuck_actions, _a_fifth_of_the_run),
    Rule("entropy", collapsed_entropy, _a_fifth_of_the_run),
    Rule("critic", useless_critic, _a_fifth_of_the_run, from_start=True),
)
