"""Choose the device and the number of threads."""

import os
import re
import threading

import torch
from absl import logging

from trainer.accelerate.capture import Accelerator
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError
from trainer.networks.encoders import has_large_images
from trainer.networks.observations import encoder_space
from trainer.run.settings import Settings
from trainer.system.machine import DEFAULT_THREAD_LIMIT, usable_cores

_PARAMETERS_FOR_THREADS = 100_000  # in the policy; below it, a second eager thread only spins
_THREAD_POOLS = 3  # two of torch's, and replay's
_most_threads = 64  # of compiled code, which takes only as many as its work is worth


def limit_threads(count: int) -> None:
    """Hold this process's compiled code to so many threads, unless a run asks for more."""
    global _most_threads
    _most_threads = count


def put_gpu_first(slot: int, device: str) -> None:
    """Make that GPU, counted round, what 'cuda' means in this process and in those it starts.

    It must come before CUDA is used. A run whose `device` has a number keeps the usual ones.
    """
    if device in ("auto", "cuda") and (count := torch.cuda.device_count()) > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",")[:count] if visible else [str(n) for n in range(count)]
        first = slot % count
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[first:] + names[:first])


def check_device(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ConfigError(
            f"The device is auto, cpu, cuda, cuda:N or mps, not '{name}'.", "train_rl.device"
        )
    number = int(name.partition(":")[2] or 0)
    lacks_cuda = name.startswith("cuda") and number >= torch.cuda.device_count()
    lacks_mps = name == "mps" and not torch.backends.mps.is_available()
    if lacks_cuda or lacks_mps:
        raise ConfigError(
            f"Torch finds no device '{name}' here. Use --device=cpu.", "train_rl.device"
        )
    if name.startswith("cuda") and (fault := _fault_of(name)):
        raise ConfigError(f"'{name}' does not work: {fault} Use --device=cpu.", "train_rl.device")


def _fault_of(device: str) -> str | None:
    """Why a GPU cannot compute. Torch lists a card that is too old, or whose driver is."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return None


def prefers_gpu(spec: EnvSpec) -> bool:
    """Whether 'auto' takes a GPU. Small networks run faster replayed on the CPU."""
    return any(has_large_images(encoder_space(leaf, spec.stacked)) for leaf in spec.observations)


def check_threads(count: int | None) -> None:
    """Refuse more threads than the system will start, on which torch would crash."""
    if count is None or count <= usable_cores():
        return
    enough = threading.Event()
    try:
        for _ in range(count * _THREAD_POOLS):
            threading.Thread(target=enough.wait).start()
    except RuntimeError:
        raise ConfigError(
            f"The system will not start enough threads for num_threads = {count}. Lower it: this "
            f"process has {usable_cores()} cores.",
            "train_rl.num_threads",
        ) from None
    finally:
        enough.set()


def choose_accelerator(settings: Settings, spec: EnvSpec) -> Accelerator:
    """Where and how the networks run."""
    device = settings.device
    if device == "auto":
        was_started = torch.cuda.is_initialized()
        device = "cuda" if prefers_gpu(spec) and torch.cuda.is_available() else "cpu"
        if device != "cpu" and (fault := _fault_of(device)):
            logging.warning("The GPU does not work, so this run takes the CPU: %s", fault)
            device = "cpu"
        if device == "cuda" and not was_started:  # An environment may have left it a seed.
            torch.cuda.manual_seed_all(torch.initial_seed())
    if device.startswith("cuda"):
        torch.backends.cudnn.deterministic = True  # so that a seed gives one run
    check_threads(settings.num_threads)
    threads = settings.num_threads or min(usable_cores(), _most_threads)
    return Accelerator(settings.accelerate, threads, device)


def set_eager_threads(settings: Settings, policy: torch.nn.Module) -> None:
    """Give torch several threads if the user asked for them, or the policy is large."""
    size = sum(parameter.numel() for parameter in policy.parameters())
    is_large = size >= _PARAMETERS_FOR_THREADS
    default = min(usable_cores(), DEFAULT_THREAD_LIMIT) if is_large else 1
    torch.set_num_threads(settings.num_threads or default)
