"""Choose the device and the number of threads."""

import contextlib
import re
from collections.abc import Iterator

import torch

from trainer.accelerate.capture import Accelerator
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError
from trainer.loop.settings import Settings
from trainer.networks.encoders import has_large_images
from trainer.networks.observations import encoder_space
from trainer.system.machine import DEFAULT_THREAD_LIMIT, usable_cores

_PARAMETERS_FOR_THREADS = 100_000  # in the policy; below it, a second eager thread only spins


def check_device(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ConfigError(
            f"The device is auto, cpu, cuda, cuda:N or mps, not '{name}'.", "train_rl.device"
        )
    number = int(name.partition(":")[2] or 0)
    if (name.startswith("cuda") and number >= torch.cuda.device_count()) or (
        name == "mps" and not torch.backends.mps.is_available()
    ):
        raise ConfigError(
            f"Torch finds no device '{name}' here. Use --device=cpu.", "train_rl.device"
        )


def choose_accelerator(s: Settings, spec: EnvSpec) -> Accelerator:
    """Small networks run faster replayed on the CPU than on a GPU, so only images go there."""
    device = s.device
    if device == "auto":
        spaces = (encoder_space(leaf, spec.stacked) for leaf in spec.observations)
        has_images = any(map(has_large_images, spaces))
        device = "cuda" if has_images and torch.cuda.is_available() else "cpu"
    return Accelerator(
        s.accelerate, s.num_threads or min(usable_cores(), DEFAULT_THREAD_LIMIT), device
    )


def set_eager_threads(s: Settings, accelerator: Accelerator, policy: torch.nn.Module) -> None:
    is_large = (
        sum(parameter.numel() for parameter in policy.parameters()) >= _PARAMETERS_FOR_THREADS
    )
    torch.set_num_threads(accelerator.max_threads if is_large or s.num_threads else 1)


@contextlib.contextmanager
def own_threads() -> Iterator[None]:
    """Start with one thread, and give the caller's setting back afterwards."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
