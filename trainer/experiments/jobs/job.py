"""A piece of work for a process of its own, what comes of it, and the places that run it."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from trainer.config.statements import Macro, Statements
from trainer.system.machine import DEFAULT_THREAD_LIMIT

DONE, FAILED, REFUSED, KILLED, STOPPED = 0, 1, 2, 137, 143  # as the command line's exit statuses
ALL_THREADS = 0  # as many as a run takes by default on the machine that runs it
LOG_FILE = "train.log"


class Job(NamedTuple):
    """A config, and what to do with it. `threads` is how many it is expected to take."""

    name: str
    task: Literal["describe", "rehearse", "train"]
    statements: Statements
    folder: Path
    threads: int = 1
    prefers_gpu: bool = False  # where its device is 'auto'
    slot: int = 0  # differs among the jobs that run at once on a machine, to spread them over GPUs
    experiment: str | None = None  # the name of its sweep's or study's folder

    @property
    def device(self) -> str:
        """The value of `train_rl.device`, read without applying the config."""
        values = {b.name.removeprefix("trainer."): b.value for b in self.statements.bindings}
        device = values.get("train_rl.device", "auto")
        while isinstance(device, Macro):
            device = values.pop(device.name, None)
        return str(device)


def cores_for(threads: int, available: int) -> int:
    """How many of a machine's cores a job keeps busy."""
    return min(threads or DEFAULT_THREAD_LIMIT, available)


class Outcome(NamedTuple):
    """How a job ended. `value` is what its task returned, if the status is DONE."""

    status: int
    message: str = ""
    value: Any = None
    warnings: tuple[str, ...] = ()


class Description(NamedTuple):
    """What `describe` finds by applying a config, without building anything."""

    settings: dict[str, str]  # as config.gin will hold them
    users: list[str]  # those of them that belong to the user's own configurables
    import_paths: list[str]
    modules: list[str]  # the paths of the user's own, which a cluster needs
    classes: dict[str, list[str]]  # of the algorithm and any curiosity: its name, then its bases'


class Rehearsal(NamedTuple):
    """What `rehearse` finds by building the run."""

    description: Description  # now with the user's networks that only building calls
    total_steps: int = 0
    threads: int = 1
    same_on_one_thread: bool = False  # it takes threads only for replay, where they change no bit
    depends_on_length: bool = True
    unused: tuple[str, ...] = ()
    prefers_gpu: bool = False


class Pool(Protocol):
    """Runs jobs. While a run trains, its folder on this machine shows how far it is."""

    @property
    def cores(self) -> int: ...

    def has_room(self, threads: int) -> bool: ...

    def start(self, job: Job) -> None: ...

    def stop(self, name: str) -> None:
        """Ask a job to save and end. Its outcome comes as any other does."""

    def wait(self, seconds: float) -> list[tuple[str, Outcome]]:
        """The jobs that have ended, by name."""

    def close(self) -> None: ...
