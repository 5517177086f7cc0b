"""The process that runs one `Group` for `SubprocVecEnv`. It imports neither torch nor numba.

A step costs one semaphore each way. Anything else is a message on the pipe, announced by a flag
in shared memory so that the pipe is not polled at every step.
"""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import statistics
import threading
import time
from collections.abc import MutableSequence, Sequence
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Semaphore
from typing import Any

import numpy as np

from trainer.config.parcels import Parcel
from trainer.envs.spec import MASK, EnvSpec
from trainer.envs.vector import shared_memory
from trainer.envs.vector.buffers import Buffers
from trainer.envs.vector.group import Group
from trainer.envs.vector.handoff import Waiter
from trainer.envs.vector.remote import GroupHost, portable_error

REQUEST, REPLY = 0, 1  # places in a worker's flags
STEP, MESSAGE, STEP_WITH_ENDS = 0, 1, 2  # their values
_GRACE_SECONDS = 2.0  # for environments to close after the trainer has died
_PROBE_STEPS = 5
_SEVERAL_TICKS_SECONDS = 0.1


def serve(
    parcel: Parcel,
    environment: dict[str, str],
    pipe: Connection,
    flags: MutableSequence[int],
    go: Semaphore,
    done: Semaphore,
) -> None:
    """A worker's main function: answer requests until told to close, or until the trainer dies."""
    _detach(environment)
    orphaned = threading.Event()
    threading.Thread(target=_watch_trainer, args=(orphaned, go), daemon=True).start()
    host = GroupHost(parcel)
    waiter = Waiter(go)
    try:
        while waiter.wait() and not orphaned.is_set():
            reply = None
            try:
                if flags[REQUEST] == STEP:
                    last_infos = host.group.step()
                    flags[REPLY] = STEP_WITH_ENDS if last_infos else STEP
                    if last_infos and any(last_infos.values()):
                        reply = pickle.dumps(last_infos)
                else:
                    task, args = pipe.recv()
                    if task is Group.close:
                        break
                    reply = pickle.dumps(host.perform(task, args))
            except Exception as error:
                reply = pickle.dumps(portable_error(error))
            if reply is not None:
                flags[REPLY] = MESSAGE
            done.release()  # first, because a large message is sent only as it is read
            if reply is not None:
                pipe.send_bytes(reply)
    except OSError:  # the trainer is gone
        orphaned.set()
    finally:
        host.close()
        if orphaned.is_set():
            _exit_with_children()


def attach(
    group: Group, path: str, description: dict[str, Any], n_envs: int, info_keys: Sequence[str]
) -> None:
    """The task that attaches a group to the block of shared memory at `path`."""
    group.attach(Buffers(EnvSpec(description), n_envs, info_keys, shared_memory.attach(path)))


def attach_again(group: Group) -> None:
    """The task that writes a later reset into the block that the group has."""
    group.attach(group.buffers)


def probe(group: Group) -> tuple[float, float]:
    """The task that times a step of environment 0, and throws that environment away.

    Returns the wall and the CPU seconds. Windows counts CPU time in ticks of 16 ms, so steps that
    seem to take none go on until several ticks have passed.
    """
    wall_times: list[float] = []
    cpu_times: list[float] = []
    try:
        group.begin(0, [0])
        spec = group.slots[0].spec
        buffers = Buffers(spec, 1)
        group.attach(buffers)
        while len(wall_times) < _PROBE_STEPS or _is_within_a_tick(wall_times, cpu_times):
            buffers.action[0] = _quiet_action(spec, buffers)
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            group.step()
            wall_times.append(time.perf_counter() - wall_start)
            cpu_times.append(time.process_time() - cpu_start)
    finally:
        group.close()
    wall, share = statistics.median(wall_times), sum(cpu_times) / sum(wall_times)
    return wall, max(statistics.median(cpu_times), wall * share)


def _is_within_a_tick(wall_times: list[float], cpu_times: list[float]) -> bool:
    return statistics.median(cpu_times) == 0 and sum(wall_times) < _SEVERAL_TICKS_SECONDS


def _quiet_action(spec: EnvSpec, buffers: Buffers) -> np.ndarray:
    """A harmless action: zero where the limits allow it, and each entry's first legal option."""
    mask = buffers.obs[MASK][0] if spec.masked else np.ones(sum(spec.choices), bool)
    firsts = (part.argmax() for part in np.split(mask, np.cumsum(spec.choices)[:-1]))
    entries: list[Any] = []
    for leaf in spec.actions:
        if leaf.kind == "box":
            entries.extend(np.clip(0, leaf.low, leaf.high).ravel())
        else:
            entries.extend(next(firsts) for _ in range(leaf.size))
    return np.reshape(entries, spec.action_layout()[0])


def _detach(environment: dict[str, str]) -> None:
    """The trainer decides when workers stop, so Ctrl-C must reach neither them nor a simulator."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, not inherited by subprocesses
    os.environ.clear()  # the fork server's may be out of date
    os.environ.update(environment)
    random.seed()
    np.random.seed()


def _watch_trainer(orphaned: threading.Event, go: Semaphore) -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    orphaned.set()
    go.release()
    time.sleep(_GRACE_SECONDS)
    _exit_with_children()


def _exit_with_children() -> None:
    with contextlib.suppress(AttributeError):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
