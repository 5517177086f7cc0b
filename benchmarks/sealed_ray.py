"""A two-node Ray cluster for the tests and the benchmarks, where it can reach nothing.

Ray contacts outside and cloud-metadata addresses as it starts. So it starts only in a network
namespace that has nothing but loopback. Every process in there ends with the first.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

_SEAL = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
_SEAL += ["--mount-proc", "sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "-"]


def why_not_sealed() -> str | None:
    """The reason why no such namespace can be made here, if there is one."""
    check = "import socket; assert len(found := socket.if_nameindex()) == 1, found"
    try:
        trial = run_sealed("-c", check, capture_output=True)
    except OSError as error:
        return f"No network namespace can be made: {error}"
    return f"No network namespace can be made: {trial.stderr}" if trial.returncode else None


def run_sealed(*arguments: Any, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run Python in a namespace, with Ray's files in a folder that is then removed."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # sockets need short paths
        places = dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], home)
        environment = os.environ | places | {"RAY_USAGE_STATS_ENABLED": "0"}
        environment |= {"RAY_AUTH_MODE": "disabled", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment.pop("RAY_ADDRESS", None)
        command = [*_SEAL, sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, text=True, **options)


def is_sealed() -> bool:
    only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    return only_loopback and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"


class Cluster:
    """Each node has one CPU."""

    def __init__(self, keeper: Any) -> None:
        self._keeper = keeper
        self.address = self._answer()

    def lose_a_node(self) -> None:
        print(file=self._keeper.stdin, flush=True)
        self._answer()

    def _answer(self) -> str:
        for line in self._keeper.stdout:
            if line.startswith("ready "):
                return line.split()[1]
        raise RuntimeError("The Ray cluster has ended.")


@contextlib.contextmanager
def cluster(hidden: Any = None) -> Iterator[Cluster]:
    """To the nodes, the folder `hidden` is empty and cannot be written."""
    command = [sys.executable, __file__]
    if hidden:
        hide = 'mount -t tmpfs -o ro none "$0" && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", hide, str(hidden), *command]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=os.environ["HOME"], env=environment, **pipes) as keeper:
        yield Cluster(keeper)


def _keep() -> None:
    if not is_sealed():
        sys.exit("Ray is started only in a network namespace that has nothing but loopback.")
    from ray.cluster_utils import Cluster as Nodes

    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    head = {"include_dashboard": False, "_system_config": quick_to_notice}
    nodes = Nodes(initialize_head=True, head_node_args=head, enable_token_auth=False)
    second = nodes.add_node()
    print("ready", nodes.address, flush=True)
    for _ in sys.stdin:
        nodes.remove_node(second, allow_graceful=False)
        print("ready", nodes.address, flush=True)


if __name__ == "__main__":
    _keep()
