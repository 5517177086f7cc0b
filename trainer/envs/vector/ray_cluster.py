"""Join the Ray cluster that the user names. Nothing here ever starts one."""

import contextlib
import logging
import os
import re
import signal
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.envs.suites import explaining_missing_extras
from trainer.envs.vector.ray_code import write_package
from trainer.errors import ConfigError

_PATIENCE_SECONDS = 4.0
# How an HTTP/2 client opens (RFC 9113, section 3.4). A server's first frame is its own settings.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS_FRAME = b"\x04"


def import_ray() -> Any:
    """The `ray` module, with its usage reports and its starting of clusters turned off."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call without a connection starts a cluster
    with explaining_missing_extras():
        import ray
    return ray


def check_reachable(address: str) -> None:
    """Refuse an address at which no cluster answers. Ray itself would keep trying for minutes."""
    match = re.fullmatch(r"(?:ray://)?(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[3]) < 65_536:
        raise ConfigError(
            f"A Ray address is HOST:PORT, as `ray start --head` prints it, not '{address}'."
        )
    try:
        with socket.create_connection((match[1] or match[2], match[3]), _PATIENCE_SECONDS) as line:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            line.sendall(_GREETING)
            if line.recv(4, socket.MSG_WAITALL)[3:] == _SETTINGS_FRAME:
                return
        reason = "something else answers there"
    except TimeoutError:
        reason = f"no answer in {_PATIENCE_SECONDS:g} seconds"
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise ConfigError(
        f"Cannot reach a Ray cluster at {address} ({reason}). Start one with `ray start --head`, "
        "and give the address that it prints."
    )


@contextlib.contextmanager
def connected(address: str, modules: Iterable[str]) -> Iterator[Any]:
    """Yields `ray`. The cluster's workers can import the trainer and the `modules`, by path."""
    check_reachable(address)
    ray = import_ray()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_package(package := Path(folder, "code.zip"), modules)
            try:
                environment = {"working_dir": str(package)}
                ray.init(address, runtime_env=environment, logging_level=logging.ERROR)
            except Exception as error:  # another version, a missing token, a missing extra
                raise ConfigError(f"Cannot join the Ray cluster at {address}: {error}") from None
        if handler and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's own would end the process unsaved
        yield ray
    finally:
        ray.shutdown()
