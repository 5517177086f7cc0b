"""Train a reinforcement-learning agent from a gin file.

usage: python rl_trainer.py [COMMAND] --flags      (once installed: rl-trainer [COMMAND] --flags)
  as in: python rl_trainer.py --config_file=ppo_acrobot.gin --config='PPO.gamma = 0.98'
commands:
  train      the default; an existing run resumes
  check      try the config, the environment and an update, and print what would run
  evaluate   print a run's score as JSON
  export     write a run's policy as an ONNX file
  sweep      train every combination of --seeds and --grid, several at once
  tune       search for hyperparameters, and write best.gin
  report     compare the runs under some folders: report FOLDER... --to=report.html
"""

from trainer.commands import cli
from trainer.commands.flag_table import define_flags

define_flags(__name__)


def main() -> None:
    cli.run(heading=__doc__ or "")


if __name__ == "__main__":
    main()
