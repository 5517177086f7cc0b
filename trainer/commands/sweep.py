"""`sweep`: one run folder for each combination of seeds and settings."""

from absl.flags import FlagValues

from trainer.commands.arguments import experiment_folder, read_flags
from trainer.errors import ConfigError
from trainer.experiments.machines import Machines
from trainer.experiments.sweep import grid
from trainer.experiments.sweep.runner import sweep


def main(flags: FlagValues) -> None:
    folder, statements = experiment_folder(flags), read_flags(flags)
    if flags.seeds is not None and flags.seed is not None:
        raise ConfigError("Give --seeds or --seed, not both.")
    seeds = None if flags.seeds is None else grid.read_seeds(flags.seeds)
    with Machines(flags.jobs, flags.ray_address) as machines:
        sweep(machines, statements, folder, grid.read_axes(flags.grid), seeds, flags.index)
