"""`evaluate`: a run's score on fresh episodes, as one JSON object."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from trainer.commands.configuring import configured, stored_config
from trainer.commands.outputs import output_path, write_output
from trainer.system.seeds import EVALUATION_ENVS, derive_seed

_NEEDS = r"train_rl\.(eval_)?(env_\w+|wrappers)"


def main(flags: Any) -> None:
    video = flags.video and output_path(flags.video, "--video", (".gif", ".mp4"))
    # Only the result goes to stdout, whatever the user's code prints.
    with (
        contextlib.redirect_stdout(sys.stderr),
        configured(flags, stored_config(flags), _NEEDS) as (s, _),
    ):
        if not any("trajectory_dump_dir" in text for text in flags.config):
            s.trajectory_dump_dir = flags.trajectory_dump_dir  # not the folder that training filled
        result = _evaluate(s, flags.checkpoint, video)
    print(json.dumps(result))


def _evaluate(s: Any, which: str, video: Path | None) -> dict[str, Any]:
    from trainer.commands.policies import policy_of_run
    from trainer.loop import environments, hardware
    from trainer.loop.collection import add_episodes
    from trainer.loop.evaluation import Evaluator
    from trainer.loop.parts import algorithm_class
    from trainer.loop.recording import recorded_once
    from trainer.storage.metrics import Means

    if s.has_only_data:
        environments.no_environment()
    hardware.check_device(s.device)
    policy, factory = policy_of_run(s, which), environments.evaluation_factory(s, s.n_envs)
    accelerator = hardware.choose_accelerator(s, policy.spec)
    policy.to(accelerator.device)
    hardware.set_eager_threads(s, accelerator, policy)
    # Not the seeds of the evaluations during training, on which `best` was chosen.
    seed = derive_seed(s.seed, EVALUATION_ENVS, 1)
    with environments.start(
        s, factory, environments.evaluation_count(s), for_evaluation=True
    ) as envs:
        envs.reset(seed)
        policy.spec = environments.spec_for_acting(envs.spec, policy.spec)
        with recorded_once(s, envs.spec, factory, algorithm_class(s).__name__) as record:
            evaluator = Evaluator(
                policy, envs, accelerator, s.eval_deterministic, s.eval_max_steps, record
            )
            episodes = evaluator.run(s.eval_episodes, seed)
    if video:
        _film(
            policy, factory, accelerator.device, s.eval_deterministic, derive_seed(seed, 0), video
        )
    add_episodes(means := Means(), "", episodes)
    scalars, returns = means.take(), [episode.reward for episode in episodes]
    return {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "mean_length": scalars["/episode_length"],
        "returns": returns,
        "info": {tag[6:]: value for tag, value in scalars.items() if tag.startswith("/info/")},
    }


def _film(
    policy: Any, factory: Any, device: str, deterministic: bool, seed: int, path: Path
) -> None:
    from trainer.envs.suites import explaining_missing_extras
    from trainer.loop import generators
    from trainer.loop.evaluation import Camera
    from trainer.storage.dashboards import gif

    camera = Camera(factory)
    with camera.envs, generators.seeded(seed):
        frames = camera.film(policy, device, deterministic, seed)
    if path.suffix.lower() == ".gif":
        write_output(path, gif(frames, camera.fps))
        return
    with explaining_missing_extras():
        import imageio.v3 as imageio
        import imageio_ffmpeg  # noqa: F401

    options: Any = {"extension": ".mp4", "fps": camera.fps, "macro_block_size": 2}
    write_output(path, imageio.imwrite("<bytes>", frames, **options))
