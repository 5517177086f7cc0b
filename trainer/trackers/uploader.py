"""The process that sends a run's folder to a tracker, until its standard input stirs or ends.

It asks the record what that holds already, so that after any interruption each epoch is there once.
"""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import filelock

from trainer.storage.folder import written_settings
from trainer.trackers.run_reader import RunReader
from trainer.trackers.tracker import Order, Tracker, own_file

_POLL_SECONDS, _RETRY_SECONDS = 1.0, 30.0
_LATER = "Whatever is missing is sent when the same command is run again."


def main() -> None:
    order = Order(*json.loads(sys.argv[1]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Windows, Ctrl-C reaches it too.
    logging.disable(logging.WARNING)  # the clients' remarks
    has_ended = threading.Event()
    # On Windows, a thread that reads standard input holds up imports and new processes.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_watch_trainer, args=(pipe, order, has_ended), daemon=True).start()
    # The uploader of an earlier start may linger.
    with filelock.FileLock(own_file(order.folder, order.package, "lock")):
        has_warned = False
        while True:
            is_last_try = has_ended.is_set()
            try:
                _send(order, has_ended)
                return
            except Exception as error:  # whatever a client raises
                if is_last_try:
                    _warn(f"{order.package} failed: {_in_one_line(error)} {_LATER}")
                    return
                if not has_warned:
                    _warn(f"{order.package} failed, and will be tried again: {_in_one_line(error)}")
                    has_warned = True
            has_ended.wait(_RETRY_SECONDS)


def _send(order: Order, has_ended: threading.Event) -> None:
    """Open the record, follow the run to its end, and close it."""
    folder = Path(order.folder)
    tracker = _opened(order, written_settings(folder))
    with tempfile.TemporaryDirectory() as scratch:
        reader = RunReader(folder, Path(scratch))
        is_last = False
        while not is_last:
            is_last = has_ended.wait(_POLL_SECONDS)
            for epoch in reader.new_epochs():
                if epoch.step > tracker.last_step:
                    tracker.add(epoch)
        tracker.finish(policy := reader.final_policy())
    if policy:
        own_file(folder, order.package, "complete").touch()


def _opened(order: Order, settings: dict[str, str]) -> Tracker:
    if order.package == "wandb":
        from trainer.trackers.wandb_tracker import WandBTracker

        return WandBTracker(order, settings)
    from trainer.trackers.mlflow_tracker import MLflowTracker

    return MLflowTracker(order, settings)


def _watch_trainer(pipe: int, order: Order, has_ended: threading.Event) -> None:
    os.read(pipe, 1)
    has_ended.set()
    time.sleep(order.timeout)
    _warn(f"{order.package} has not finished within {order.timeout:g} s. {_LATER}")
    os._exit(1)


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
