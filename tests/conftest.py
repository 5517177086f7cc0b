import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gin
import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    gin.clear_config()
