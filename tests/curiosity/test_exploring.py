"""Each bonus, and the one in the docs, finds a goal that plain PPO does not."""

import re
from pathlib import Path

import pytest

from support.runs import ROOT, metrics

WINDING = ["S.......", "#######.", "........", ".#######", "......G."]  # 24 steps
SHORT_RUN = f"""
Maze.layout = {WINDING}
train_rl.env_kwargs = {{'max_episode_steps': 50}}
train_rl.n_envs = 16
train_rl.steps_per_epoch = 8192
train_rl.total_steps = 262144
train_rl.eval_every = 0
train_rl.callbacks = [@EarlyStopping()]
EarlyStopping.metric = 'train/info/is_success'
EarlyStopping.threshold = 0.8
PPO.n_steps = 64
PPO.batch_size = 512
"""
EPISODIC = "".join(
    f"EpisodicCuriosity.{setting}\n"
    for setting in ("k = 3", "train_every = 1024", "warmup_steps = 2048", "batch_size = 128")
)


@pytest.mark.parametrize(
    ("config", "bindings", "solves"),
    [
        ("ppo_maze", "", False),
        ("ppo_curiosity_maze", EPISODIC, True),
        ("ppo_icm_maze", "ICM.batch_size = 64", True),
        ("ppo_rnd_maze", "", True),
        ("counts", "", True),
    ],
    ids=["plain", "episodic", "ICM", "RND", "docs"],
)
def test_a_winding_corridor_is_solved_only_with_a_bonus(config, bindings, solves, cli, monkeypatch):
    monkeypatch.setattr("gin.config._INTERACTIVE_MODE", True)
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    for file, text in re.findall(r"```\w+\n# (counts\.\w+)\n(.*?)```", page, re.DOTALL):
        Path(file).write_text(text, "utf-8")
    Path("short.gin").write_text(SHORT_RUN + bindings, "utf-8")
    flags = "--config_file=short.gin", "--vec_env_class=DummyVecEnv", "--output_dir=out"
    status, _, err = cli(f"--config_file={config}.gin", *flags)
    assert status == 0 and "warning" not in err.lower()
    success = max(row["train/info/is_success"] for row in metrics("out"))
    assert success >= 0.8 if solves else success < 0.05
