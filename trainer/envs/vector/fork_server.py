"""Imported only by the fork server, before it forks any worker."""

import gc
import signal

import trainer.envs.vector.worker  # noqa: F401

# A scheduler's SIGTERM reaches every process, and the trainer needs its workers in order to save.
# The server ends by itself when the trainer does.
signal.signal(signal.SIGTERM, lambda *_: None)
gc.freeze()  # or the workers' garbage collectors would write to every shared page
