"""`check`: build the run, step its environments a little, and print what would run."""

import contextlib
from typing import Any

from trainer.commands.configuring import configured, warn_of_unused
from trainer.errors import ConfigError
from trainer.storage.archives import check_storable

_STEPS = 20


def main(flags: Any) -> None:
    with configured(flags) as (settings, config), contextlib.ExitStack() as cleanup:
        from trainer.loop import opening
        from trainer.loop.parts import Parts, choose_folder
        from trainer.loop.persistence import callback_states, check_resumable, start_from
        from trainer.storage.folder import holds_a_run
        from trainer.training import train_rl

        folder = choose_folder(settings)
        parts = Parts(settings, folder, cleanup)
        effective = opening.effective_config(train_rl, settings)
        if holds_a_run(folder):
            opening.changes(opening.stored_settings(folder), effective, folder)
        elif settings.init_from:
            start_from(parts, settings.init_from)
        check_resumable(parts)
        envs = parts.envs or (parts.evaluator and parts.evaluator.envs)
        if envs and (player := parts.collector or parts.evaluator):
            obs = envs.reset(settings.seed)
            for _ in range(_STEPS):
                obs = envs.step(player.actor(obs)).obs
        try:
            check_storable(
                {"environment": envs and envs.own_states(), "callbacks": callback_states(parts)}
            )
        except TypeError as error:
            raise ConfigError(str(error)) from None
        warn_of_unused(config, settings)

        spec, algorithm, total = parts.spec, parts.algorithm, parts.clock.total_steps
        weights = sum(p.numel() for p in algorithm.parameters() if p.requires_grad)
        print(effective.text())
        if envs:
            print(
                f"# environment:  {envs.n_envs} x {parts.factory.name} on {type(envs).__name__}"
                + ", for evaluation" * parts.clock.offline
            )
        if parts.data:
            print(f"# dataset:      {parts.data.summary}")
        print(f"# observations: {' '.join(str(spec.observation_space).split())}")
        print(
            f"# actions:      {' '.join(str(spec.action_space).split())}" + ", masked" * spec.masked
        )
        print(
            f"# algorithm:    {type(algorithm).__name__}, {weights:,} weights "
            f"on {parts.accelerator.device}"
        )
        unit = "gradient steps" if parts.clock.offline else "steps"
        print(f"# length:       {total:,} {unit}, in epochs of {parts.epoch_size:,}")
        checked = "dataset" if settings.has_only_data else "environment"
        print(f"# The config and the {checked} are in order.")
