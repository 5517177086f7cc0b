"""`evaluate`: a run's score on fresh episodes, as one JSON object."""

import contextlib
import dataclasses
import json
import sys

from absl.flags import FlagValues

from trainer.commands.arguments import configured, stored_config
from trainer.configuring import ENVIRONMENT_SETTINGS
from trainer.storage.outputs import VIDEO_SUFFIXES, output_path


def main(flags: FlagValues) -> None:
    video = output_path(flags.video, "--video", VIDEO_SUFFIXES) if flags.video else None
    # Only the result goes to stdout, whatever the user's code prints.
    stdout = sys.stdout
    with (
        contextlib.redirect_stdout(sys.stderr),
        configured(flags, stored_config(flags), ENVIRONMENT_SETTINGS) as (settings, _),
    ):
        from trainer.deploy.stored_run import evaluate_run

        if not any("trajectory_dump_dir" in text for text in flags.config):
            # Never the folder that training filled.
            settings = dataclasses.replace(settings, trajectory_dump_dir=flags.trajectory_dump_dir)
        score = evaluate_run(settings, flags.checkpoint, video, watch=flags.watch)
        print(json.dumps(score), file=stdout)
