"""Rebuild TorchRL's C++ extension, which holds its prioritised replay. `make peers` runs this.

Its wheel is linked against a newer torch than the one that every side uses, and has the sources.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch


def rebuild() -> None:
    found = importlib.util.find_spec("torchrl")
    if found is None or found.origin is None:
        sys.exit("TorchRL is not installed for this interpreter.")
    package, libtorch = Path(found.origin).parent, Path(torch.__file__).parent
    headers = [libtorch / "include", libtorch / "include/torch/csrc/api/include"]
    command = [os.environ.get("CXX", "c++"), "-O3", "-std=c++20", "-shared", "-fPIC"]
    command += [f"-I{folder}" for folder in (*headers, sysconfig.get_path("include"))]
    command += [str(source) for source in (package / "csrc").glob("*.cpp")]
    command += [f"-L{libtorch / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
    command += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    target = package / f"_torchrl{sysconfig.get_config_var('EXT_SUFFIX')}"
    print("Compiling TorchRL's extension", flush=True)
    subprocess.run([*command, "-o", target], check=True)


if __name__ == "__main__":
    try:
        import torchrl._torchrl  # noqa: F401
    except ImportError:
        rebuild()
