"""`evaluate`: a run's score on fresh episodes, as one JSON object."""

import contextlib
import dataclasses
import json
import sys

from absl.flags import FlagValues

from trainer.commands.arguments import configured, stored_config
from trainer.storage.outputs import output_path

_NEEDS = r"train_rl\.(eval_)?(env_\w+|wrappers)"


def main(flags: FlagValues) -> None:
    video = output_path(flags.video, "--video", (".gif", ".mp4")) if flags.video else None
    # Only the result goes to stdout, whatever the user's code prints.
    with (
        contextlib.redirect_stdout(sys.stderr),
        configured(flags, stored_config(flags), _NEEDS) as (settings, _),
    ):
        from trainer.deploy.configured_policy import policy_of_run, score_stored_policy

        if not any("trajectory_dump_dir" in text for text in flags.config):
            # Never the folder that training filled.
            settings = dataclasses.replace(settings, trajectory_dump_dir=flags.trajectory_dump_dir)
        score = score_stored_policy(policy_of_run(settings, flags.checkpoint), settings, video)
    print(json.dumps(score))
