"""The tags that settings name, such as `best_metric`, and what to say if one never comes."""

from absl import logging

from trainer.errors import ConfigError, nearest, suggestion

_ALWAYS_LOGGED = [
    "timing/fps",
    "train/episode_return",
    "train/episode_length",
    "eval/episode_return",
    "eval/episode_length",
]


def check_metric(tag: str, evaluates: bool, setting: str) -> None:
    """Refuse a tag that can never appear. Those of `info`, losses and callbacks are unknown."""
    group, _, name = tag.partition("/")
    is_of_episodes = group in ("train", "eval") and not name.startswith(("info", "team/"))
    may_be_a_slip = tag not in _ALWAYS_LOGGED and (is_of_episodes or not name)
    if may_be_a_slip and (meant := nearest(tag, _ALWAYS_LOGGED, 0.7)):
        message = f"{setting}: there is no metric '{tag}'. Did you mean '{meant}'?"
        raise ConfigError(message, setting)
    if tag.startswith("eval/") and not evaluates:
        raise ConfigError(
            f"{setting} is '{tag}', but nothing is evaluated: train_rl.eval_every = 0 turns "
            "evaluation off, and so does having no environment.",
            setting,
        )


class WatchedMetric:
    """A tag that something waits for. Warns once if an evaluated epoch has passed without it."""

    def __init__(self, tag: str, setting: str) -> None:
        self._tag = tag
        self._setting = setting
        self._may_warn = True

    def is_in(self, metrics: dict[str, float]) -> bool:
        if self._tag in metrics:
            self._may_warn = False
            return True
        if self._may_warn and "eval/episode_return" in metrics:
            hint = suggestion(self._tag, metrics)
            logging.warning("%s: there is no metric '%s' so far.%s", self._setting, self._tag, hint)
            self._may_warn = False
        return False
