"""`evaluate --watch`, and TensorBoard's layout."""

import json
import re

import gin
import gymnasium as gym
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2

import trainer
from support.envs import Walk
from support.runs import metrics, train

BRIEF = {"n_epochs": 1, "eval_every": 0, "accelerate": False}


@pytest.mark.parametrize(
    "task",
    [
        {"env_name": "CartPole-v1", "env_kwargs": {"max_episode_steps": 3}},
        {"env_class": "Maze", "eval_max_steps": 3},  # which draws only into arrays
        {"env_name": "mpe/simple_spread", "env_kwargs": {"max_cycles": 1}},
    ],
)
def test_watching_draws_each_step_in_a_window(task, cli, tmp_path, monkeypatch):
    pygame = pytest.importorskip("pygame")
    train(tmp_path / "run", **task, **BRIEF)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface()))
    assert cli("evaluate", "--output_dir=run", "--episodes=2")[0] == 0 and not shown
    status, out, _ = cli("evaluate", "--output_dir=run", "--episodes=2", "--watch")
    assert status == 0 and len(json.loads(out)["returns"]) == 2
    assert len(shown) >= 6 and None not in shown


class Drawn(Walk):
    """It draws only into arrays, and names no frame rate."""

    metadata = {"render_modes": ("rgb_array",)}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class Unlisted(Drawn):
    metadata = {}  # noqa: RUF012


@pytest.mark.parametrize(
    "task",
    [
        {"env_class": Drawn},
        {"env_class": lambda render_mode=None: Drawn(render_mode)},
        {"env_class": lambda: Unlisted("rgb_array")},
        {
            "env_name": "CartPole-v1",
            "env_kwargs": {"render_mode": "rgb_array"},
            "wrappers": [
                gym.wrappers.AddRenderObservation,
                (gym.wrappers.ResizeObservation, {"shape": (4, 4)}),
            ],
        },
    ],
)
def test_frames_are_shown_however_the_environment_is_made(task, tmp_path, monkeypatch):
    pygame = pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train(tmp_path, **task, **BRIEF, eval_max_steps=2)
    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(None))
    assert trainer.evaluate(tmp_path, 1, watch=True, **task) == trainer.evaluate(
        tmp_path, 1, **task
    )
    assert len(shown) >= 2


def test_an_environment_that_lists_no_mode_is_refused(tmp_path):
    train(tmp_path, env_class=Unlisted, **BRIEF)
    with pytest.raises(trainer.ConfigError, match="render_modes"):
        trainer.evaluate(tmp_path, watch=True, env_class=Unlisted)


def test_what_cannot_be_watched_is_refused(cli, tmp_path, monkeypatch):
    train(tmp_path / "walk", **BRIEF)
    status, _, err = cli("evaluate", "--output_dir=walk", "--watch")
    assert status == 2 and "Walk cannot be watched" in err

    gin.clear_config()
    train(tmp_path / "pole", env_name="CartPole-v1", **BRIEF)
    monkeypatch.setattr("trainer.deploy.watching.can_open_a_window", lambda: False)
    status, _, err = cli("evaluate", "--output_dir=pole", "--watch")
    assert status == 2 and "no screen" in err and "--video" in err


def test_each_chart_of_the_layout_has_one_line(tmp_path):
    train(tmp_path, accelerate=False)
    latest = EventAccumulator(str(tmp_path)).Reload().Tensors("custom_scalars__config__")[-1]
    layout = layout_pb2.Layout.FromString(latest.tensor_proto.string_val[0])
    tags, lines = metrics(tmp_path, timing=True)[-1], []
    for category in layout.category:
        for chart in category.chart:
            lines.append([x for x in tags if any(re.match(own, x) for own in chart.multiline.tag)])
    assert {len(own) for own in lines} == {1}
    assert all([x] in lines for x in ("loss/policy", "loss/value", "eval/episode_length"))
