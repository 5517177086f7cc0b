"""Try whether environments disturb each other in a worker, for a backend that has none."""

from trainer.config import parcels
from trainer.envs.factory import EnvFactory
from trainer.envs.vector import isolation, processes
from trainer.envs.vector.group import Group
from trainer.envs.vector.worker_handle import WorkerHandle, WorkerLostError
from trainer.errors import ConfigError, RunError

_SECONDS = 120.0  # for the imports, and again for the trial


def disturb_each_other(factory: EnvFactory, threaded: bool) -> bool | None:
    """As `isolation`'s, but the spare environments leave no trace in this process.

    Only those that cannot be sent to a worker, or loaded there, are tried here.
    """
    try:
        parcel = parcels.pack(factory)
    except Exception:  # pickling runs the user's code, which may raise anything
        return isolation.disturb_each_other(factory, threaded)

    worker = WorkerHandle(parcel, processes.DEFAULT_START_METHOD)
    try:
        worker.request(Group.load)
        worker.result(_SECONDS)
        worker.request(isolation.in_worker, threaded)
        return worker.result(_SECONDS)
    except (ConfigError, RunError):
        return isolation.disturb_each_other(factory, threaded)
    except WorkerLostError:
        return None
    finally:
        worker.kill()
