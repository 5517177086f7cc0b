"""The choice of a device."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from trainer.envs.spec import EnvSpec
from trainer.networks.policy import Policy
from trainer.run.hardware import choose_accelerator
from trainer.run.settings import Settings


@pytest.mark.parametrize(
    ("space", "device"),
    [
        (Box(-1, 1, (4,)), "cpu"),
        (Box(0, 255, (35, 40, 3), np.uint8), "cpu"),
        (Box(0, 255, (36, 40, 3), np.uint8), "cuda"),
        (Box(0, 9, (2, 40, 40), np.uint8), "cuda"),
        (Dict(arm=Discrete(3), eye=Box(0, 1, (40, 40))), "cuda"),
    ],
)
def test_a_gpu_is_chosen_for_the_nature_network(space, device, monkeypatch):
    spec = EnvSpec.of(space, Discrete(2))
    layers = Policy(spec, "stochastic", {}, [], "relu").modules()
    kernels = [layer.kernel_size for layer in layers if isinstance(layer, torch.nn.Conv2d)]
    assert ((8, 8) in kernels) == (device == "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))  # its trial works
    assert choose_accelerator(Settings(), spec).device == device
