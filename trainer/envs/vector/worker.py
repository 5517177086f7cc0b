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
import traceback
from typing import Any

import numpy as np

from trainer.config.parcels import Parcel
from trainer.envs.spec import MASK, EnvSpec
from trainer.envs.vector import shared_memory
from trainer.envs.vector.buffers import Buffers
from trainer.envs.vector.group import EnvError, Group
from trainer.envs.vector.handoff import Waiter
from trainer.errors import ConfigError, RunError
from trainer.system.seeds import GLOBALS, derive_seed

REQUEST, REPLY = 0, 1  # places in a worker's flags
STEP, MESSAGE, STEP_WITH_ENDS = 0, 1, 2  # their values
_GRACE_SECONDS = 2.0  # for environments to close after the trainer has died
_PROBE_STEPS = 5


def serve(
    parcel: Parcel, environment: dict[str, str], pipe: Any, flags: Any, go: Any, done: Any
) -> None:
    _detach(environment)
    orphaned = threading.Event()
    threading.Thread(target=_watch_trainer, args=(orphaned, go), daemon=True).start()
    service, waiter = _Service(parcel), Waiter(go)
    try:
        while waiter.wait() and not orphaned.is_set():
            reply: Any = None
            try:
                if flags[REQUEST] == STEP:
                    infos = service.group.step()
                    flags[REPLY] = STEP_WITH_ENDS if infos else STEP
                    reply = pickle.dumps(infos) if infos and any(infos.values()) else None
                else:
                    method, args = pipe.recv()
                    if method == "close":
                        break
                    reply = pickle.dumps(service.handle(method, args))
            except ConfigError as error:
                reply = pickle.dumps(ConfigError(error.message, error.setting))
            except RunError as error:
                reply = pickle.dumps(EnvError(error.message))
            except Exception:
                reply = pickle.dumps(EnvError(f"A worker failed:\n{traceback.format_exc()}"))
            if reply is not None:
                flags[REPLY] = MESSAGE
            done.release()  # first, because a large message is sent only as it is read
            if reply is not None:
                pipe.send_bytes(reply)
    except OSError:  # the trainer is gone
        orphaned.set()
    finally:
        service.close()
        if orphaned.is_set():
            _exit_with_children()


class _Service:
    group: Group

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    def handle(self, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self if hasattr(self, method) else self.group, method)(*args)

    def load(self) -> None:
        factory = self._parcel.open()
        self.group = Group(factory)
        factory.load()

    def begin(self, seed: int, episodes: list[int]) -> Any:
        # Forked workers would otherwise all draw the same numbers from the global generators.
        own_seed = derive_seed(seed, GLOBALS, self.group.slots[0].index, sum(episodes))
        random.seed(own_seed)
        np.random.seed(own_seed)
        return self.group.begin(seed, episodes)

    def attach(self, path: str, description: dict[str, Any], n_envs: int) -> None:
        self._buffers = Buffers(EnvSpec(description), n_envs, shared_memory.attach(path))
        self.attach_again()

    def attach_again(self) -> None:
        self.group.attach(self._buffers)

    def probe(self) -> tuple[float, float]:
        """The wall and CPU seconds of a step of environment 0, which is then thrown away."""
        walls, cpus = [], []
        try:
            self.group.begin(0, [0])
            spec = self.group.slots[0].spec
            self.group.attach(buffers := Buffers(spec, 1))
            for _ in range(_PROBE_STEPS):
                buffers.action[0] = _quiet_action(spec, buffers)
                wall, cpu = time.perf_counter(), time.process_time()
                self.group.step()
                walls.append(time.perf_counter() - wall)
                cpus.append(time.process_time() - cpu)
        finally:
            self.group.close()
        return statistics.median(walls), statistics.median(cpus)

    def close(self) -> None:
        if hasattr(self, "group"):
            self.group.close()


def _quiet_action(spec: EnvSpec, buffers: Buffers) -> Any:
    """Zero where the limits allow it, and the first legal option of each discrete entry."""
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


def _watch_trainer(orphaned: threading.Event, go: Any) -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    orphaned.set()
    go.release()
    time.sleep(_GRACE_SECONDS)
    _exit_with_children()


def _exit_with_children() -> None:
    with contextlib.suppress(AttributeError):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
