"""`trainer.evaluate` and `trainer.export`: the two commands, for Python."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config import registry
from trainer.config.applied_config import AppliedConfig
from trainer.configuring import (
    ENVIRONMENT_SETTINGS,
    applied,
    config_of_run,
    require_written,
    statements_of_run,
)
from trainer.deploy.scoring import Score, video_path
from trainer.deploy.stored_run import evaluate_run, export_policy, policy_of_run
from trainer.run.process_state import ProcessState
from trainer.run.settings import Settings
from trainer.run.stored_policy import HeadMaker, Maker
from trainer.storage.outputs import MODEL_SUFFIXES, output_path


def evaluate(
    output_dir: str | os.PathLike,
    episodes: int | None = None,
    *,
    checkpoint: str | int = "last",
    video: str | os.PathLike | None = None,
    watch: bool = False,
    encoder: Maker | None = None,
    head: HeadMaker | None = None,
    **settings: Any,
) -> Score:
    """Score a stored run's policy on fresh episodes, as the `evaluate` command does.

    It reads the run's config.gin, which can run code. Your own gin bindings are left as they are.

    Args:
        output_dir: The run's folder.
        episodes: How many to play. The default is the run's `eval_episodes`.
        checkpoint: 'last', 'best' or the number of an epoch.
        video: A .gif or .mp4 file, into which to film one episode.
        watch: Whether to play the episodes one by one, in the environment's own window.
        encoder: What made the policy's encoder, if config.gin cannot name it.
        head: The same for its head.
        settings: Parameters of `train_rl`, over the run's own, such as `eval_deterministic=False`
            or an `env_class` that config.gin cannot name.

    Returns:
        A dict of `mean_return`, `std_return`, `mean_length`, `returns` and `info`.
    """
    video_file = video_path(video)
    settings.setdefault("trajectory_dump_dir", None)  # never the folder that training filled
    if episodes is not None:
        settings["eval_episodes"] = episodes
    with _stored_config(output_dir, settings, ENVIRONMENT_SETTINGS) as (resolved, _):
        return evaluate_run(resolved, checkpoint, video_file, encoder, head, watch)


def export(
    output_dir: str | os.PathLike,
    to: str | os.PathLike,
    *,
    checkpoint: str | int = "last",
    encoder: Maker | None = None,
    head: HeadMaker | None = None,
    agent: str | None = None,
) -> Path:
    """Write a stored run's deterministic policy as ONNX or as C, as the `export` command does.

    It reads the run's config.gin, which can run code. Your own gin bindings are left as they are.

    Args:
        output_dir: The run's folder.
        to: The .onnx or .h file to write.
        checkpoint: 'last', 'best' or the number of an epoch.
        encoder: What made the policy's encoder, if config.gin cannot name it.
        head: The same for its head.
        agent: Whose policy to write, in a run with several agents.

    Returns:
        The path of the file.
    """
    path = output_path(to, "to", MODEL_SUFFIXES)
    with _stored_config(output_dir, {}, needs="") as (settings, config):
        policy = policy_of_run(settings, checkpoint, encoder, head, agent)
        export_policy(policy, settings, config.unwritten, path)
    return path


@contextlib.contextmanager
def _stored_config(
    output_dir: str | os.PathLike, given: dict[str, Any], needs: str
) -> Iterator[tuple[Settings, AppliedConfig]]:
    """Inside it, gin holds the bindings of the run's config.gin, and no others."""
    statements = statements_of_run(config_of_run(output_dir))
    for name in given:
        statements.unwritten.pop(f"train_rl.{name}", None)
    require_written(statements, needs, "Pass each as a keyword argument, as to trainer.train_rl.")
    with ProcessState():
        registry.bindings().clear()
        arguments = given | {"output_dir": output_dir}
        with applied(statements, find_modules=False, arguments=arguments) as found:
            yield found
