"""The public names. One that is released has to stay, so a change to them is made here too."""

import functools
import inspect
import subprocess
import sys

import trainer
from support.runs import ROOT, metrics, small, train
from trainer.config import registry
from trainer.run.trained_policy import TrainedPolicy

FOR_PYTHON = """Run evaluate export load_policy ConfigError RunError
OnPolicy OffPolicy Curiosity Optimizer Target Scheduled
Samples Batch Experience Clock Metrics configurable critic_metrics check_shapes standardized td_loss
Temperature QFunctions Distribution Head StochasticHead SoftHead DeterministicHead QHead
FIXED Count Fraction Positive Range
Activation CountOrZero NonNegative Recurrent Sizes UnitScale Windows mlp""".split()
FOR_GIN = """train_rl PPO A2C REINFORCE AWR DQN DDPG TD3 SAC REDQ DroQ TQC BC CQL IQL
EpisodicCuriosity ICM RND NatureCNN ImpalaCNN Uniform WithoutReplacement Slices Prioritized
Hindsight SubprocVecEnv ThreadedVecEnv DummyVecEnv RayVecEnv NativeVecEnv Atari BitFlip Doom Maze
FrameStack HideEntries EarlyStopping linear exponential
PQN TD7 CrossQ LagrangianPPO LossAdjusted MotionCNN SmallCNN Offers
MAPPO VDN OpponentPool Seats WandB MLflow""".split()


def test_these_are_the_public_names():
    assert dir(trainer) == trainer.__all__ == sorted(FOR_PYTHON + FOR_GIN)
    in_gin = [name for name in trainer.__all__ if registry.configurable_of(getattr(trainer, name))]
    assert in_gin == sorted(FOR_GIN)


def test_every_public_class_and_function_has_a_docstring_of_its_own():
    def is_described(value):
        text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
        return bool(text) and not text.startswith(f"{value.__name__}(")  # a dataclass's default

    values = [getattr(trainer, name) for name in trainer.__all__]
    values = [x for x in values if inspect.isclass(x) or inspect.isfunction(x)]
    for holder in (trainer.Run, TrainedPolicy):
        members = (member for name, member in vars(holder).items() if not name.startswith("_"))
        values += [getattr(member, "fget", member) for member in members]
    assert [value for value in values if not is_described(value)] == []


def test_help_shows_the_parameters_of_a_run():
    parameters = list(inspect.signature(trainer.train_rl).parameters)
    assert list(inspect.signature(trainer.Run).parameters) == parameters
    assert parameters[:2] == ["output_dir", "env_name"]


def test_importing_the_package_loads_no_torch():
    script = "import sys, trainer; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"


def test_a_users_setting_can_be_a_schedule(tmp_path, caplog):
    class Weighted(trainer.PPO):
        weight: "trainer.Scheduled" = 1.0  # text, as under `from __future__ import annotations`

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss, metrics | {"loss/weight": 2 * self.weight}

    weight = trainer.linear(1, steps=64)
    algorithm = functools.partial(Weighted, weight=weight, **small("PPO").keywords)
    train(tmp_path, algorithm=algorithm, steps_per_epoch=32, eval_every=0)
    assert [row["loss/weight"] for row in metrics(tmp_path)] == [2, 1, 0]
    assert "eager" not in caplog.text
