"""`tune`: search for hyperparameters, and write the best as a gin file."""

from absl.flags import FlagValues

from trainer.commands.arguments import experiment_folder, read_flags
from trainer.experiments.machines import Machines
from trainer.experiments.tune.tuner import tune


def main(flags: FlagValues) -> None:
    folder, statements = experiment_folder(flags), read_flags(flags)
    with Machines(flags.jobs, flags.ray_address) as machines:
        tune(machines, statements, folder, flags.trials)
