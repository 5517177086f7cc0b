"""`check`: build the run, step its environments a little, and print what would run."""

import contextlib

from absl.flags import FlagValues

from trainer.commands.arguments import configured, warn_of_unused
from trainer.errors import ConfigError
from trainer.storage.archives import check_storable

_STEPS = 20


def main(flags: FlagValues) -> None:
    with configured(flags) as (settings, config):
        from trainer.run.actor import Actor
        from trainer.run.build import build_run
        from trainer.run.environments import subject_of
        from trainer.run.run_folder import RunFolder
        from trainer.run.stored_config import effective_config
        from trainer.training import train_rl

        folder = RunFolder(settings)
        with contextlib.closing(build_run(settings, folder.path)) as run, run.process_state:
            effective = effective_config(train_rl, settings)
            folder.check_config(effective)
            folder.check_data(run)
            algorithm = run.agent.algorithm
            accelerator = algorithm.setup.accelerator
            if envs := run.cycle.envs or run.eval_envs:
                actor = Actor(algorithm.policy, envs.n_envs, accelerator, deterministic=False)
                obs = envs.reset(settings.seed)
                for _ in range(_STEPS):
                    obs = envs.step(actor(obs)).obs
            try:
                states = envs and envs.own_states()
                check_storable({"environment": states, "callbacks": run.callbacks.state_dict()})
            except TypeError as error:
                raise ConfigError(str(error)) from None
            warn_of_unused(config, settings)

            spec, clock = algorithm.spec, run.clock
            print(effective.text())
            if envs:
                print(
                    f"# environment:  {envs.n_envs} x {subject_of(settings)} on "
                    f"{type(envs).__name__}{', for evaluation' if clock.offline else ''}"
                )
            if run.data:
                print(f"# dataset:      {run.data.summary}")
            print(f"# observations: {' '.join(str(spec.observation_space).split())}")
            masked = ", masked" if spec.masked else ""
            print(f"# actions:      {' '.join(str(spec.action_space).split())}{masked}")
            print(
                f"# algorithm:    {type(algorithm).__name__}, {run.agent.weight_count:,} weights "
                f"on {accelerator.device}"
            )
            unit = "gradient steps" if clock.offline else "steps"
            print(
                f"# length:       {clock.total_steps:,} {unit}, in epochs of {clock.epoch_size:,}"
            )
            checked = "dataset" if settings.has_only_data else "environment"
            print(f"# The config and the {checked} are in order.")
