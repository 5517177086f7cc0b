"""An error in another trainer's config points to the page on migrating."""

from pathlib import Path

import pytest

from trainer.config.other_trainers import hint_for
from trainer.config.statements import shipped_configs


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Trax", "import trax.rl\nPPO.gamma = 0.9"),
        ("Trax", "train_rl.env_name = 'Acrobot-v1'\nPPO.n_optimizer_steps = 10"),
        ("Trax", "include 'trax/rl/configs/base.gin'"),
        ("Trax", "train_rl.trainer_class = @rl_trainers.PPO"),
        ("Dopamine", "JaxDQNAgent.gamma = 0.99"),
        ("TF-Agents", "train_eval.env_name = 'Hopper-v2'"),
        ("the RL Zoo", "CartPole-v1:\n  n_timesteps: !!float 1e5\n  policy: 'MlpPolicy'"),
    ],
)
def test_it_is_named_once_after_the_error(name, text, cli):
    Path("theirs.gin").write_text(text)
    Path("run.gin").write_text("include 'theirs.gin'")
    status, _, err = cli("check", "--config_file=run.gin")
    assert status == 2 and "theirs.gin:" in err and f"written for {name}" in err
    assert err.count("docs/migrating.md") == 1


def test_our_own_are_not(cli):
    assert not any(hint_for(path.read_text()) for path in shipped_configs().rglob("*.gin"))
    status, _, err = cli("check", "--config=PPO.gama = 0.9  # was: import trax.rl")
    assert status == 2 and "migrating" not in err
