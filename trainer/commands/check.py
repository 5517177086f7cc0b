"""`check`: build the run, step its environments a little, and print what would run."""

import contextlib
from typing import Any

from trainer.commands.configuring import configured, warn_of_unused
from trainer.run.archives import check_storable
from trainer.run.errors import ConfigError

_STEPS = 20


def main(flags: Any) -> None:
    with configured(flags) as (settings, config), contextlib.ExitStack() as cleanup:
        from trainer.loop import opening
        from trainer.loop.parts import Parts, choose_folder
        from trainer.loop.persistence import callback_states, start_from
        from trainer.run.folder import holds_a_run
        from trainer.training import train_rl

        folder = choose_folder(settings)
        parts = Parts(settings, folder, cleanup)
        effective = opening.effective_config(train_rl, settings)
        if holds_a_run(folder):
            opening.changes(opening.stored_settings(folder), effective, folder)
        elif settings.init_from:
            start_from(parts, settings.init_from)
        obs = parts.envs.reset(settings.seed)
        for _ in range(_STEPS):
            obs = parts.envs.step(parts.collector.actor(obs)).obs
        try:
            check_storable(
                {"environment": parts.envs.own_states(), "callbacks": callback_states(parts)}
            )
        except TypeError as error:
            raise ConfigError(str(error)) from None
        warn_of_unused(config, settings)

        spec, algorithm, total = parts.envs.spec, parts.algorithm, parts.clock.total_steps
        weights = sum(p.numel() for p in algorithm.parameters() if p.requires_grad)
        print(effective.text())
        print(
            f"# environment:  {parts.envs.n_envs} x {parts.factory.name} "
            f"on {type(parts.envs).__name__}"
        )
        print(f"# observations: {' '.join(str(spec.observation_space).split())}")
        print(
            f"# actions:      {' '.join(str(spec.action_space).split())}" + ", masked" * spec.masked
        )
        print(
            f"# algorithm:    {type(algorithm).__name__}, {weights:,} weights "
            f"on {parts.accelerator.device}"
        )
        print(f"# length:       {total:,} steps, in epochs of {parts.epoch_size:,}")
        print("# The config and the environment are in order.")
