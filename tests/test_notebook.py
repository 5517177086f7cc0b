"""The Python interface in a real Jupyter kernel, which is reached through files and no port."""

import os
import sys
import tempfile

import pytest

from support.runs import ROOT, metrics

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="ZeroMQ has no IPC there")

DEFINE = """
import functools, gymnasium as gym, numpy as np, trainer

class Door(gym.Env):  # defined in a cell, and stepped in worker processes
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action), True, False, {}

def make_run():
    algorithm = functools.partial(trainer.PPO, n_steps=32, learning_rate=0.01)
    sizes = dict(n_envs=2, steps_per_epoch=128, total_steps=10**9, eval_every=0)
    return trainer.Run("run", env_class=Door, algorithm=algorithm, **sizes)

run = make_run()
"""


@pytest.fixture
def kernel(tmp_path):
    from jupyter_client import KernelManager

    with tempfile.TemporaryDirectory() as sockets:  # A socket's path must be short.
        manager = KernelManager(
            transport="ipc", ip=f"{sockets}/kernel", connection_file=f"{sockets}/kernel.json"
        )
        folders = {"IPYTHONDIR": str(tmp_path / "ipython"), "PYTHONPATH": str(ROOT)}
        manager.start_kernel(cwd=str(tmp_path), env=os.environ | folders)
        client = manager.client()
        client.start_channels()
        try:
            client.wait_for_ready(timeout=120)
            yield manager, client
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


def test_a_run_is_held_across_cells_and_survives_an_interrupt(kernel, tmp_path):
    manager, client = kernel

    def cell(code, interrupt_on=None):
        """What the cell printed, or the error that it raised."""
        printed = []

        def read(message):
            nonlocal interrupt_on
            printed.append(message["content"].get("text", ""))
            if interrupt_on and interrupt_on in printed[-1]:
                interrupt_on = None
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=read, stop_on_error=False, timeout=300)
        if reply["content"]["status"] == "ok":
            return "".join(printed)
        return f"{reply['content']['ename']}: {reply['content']['evalue']}"

    assert cell(DEFINE) == ""
    assert "epoch 1  steps 128" in cell("line = run.train_epoch()")
    assert "still open there. Call its close() first" in cell("run = make_run()")
    assert cell("run.train()", interrupt_on="epoch ").startswith("KeyboardInterrupt")
    cell("line = run.train_epoch()")
    assert cell("print(line['epoch'])") == f"{len(metrics(tmp_path / 'run'))}\n"
    assert cell("print(run.policy.probabilities([1]).argmax())") == "1\n"
    assert cell("print(run.evaluate(episodes=2)['returns'])") == "[1.0, 1.0]\n"
    assert cell("run.close()") == ""
    assert cell("print(trainer.evaluate('run', 2, env_class=Door)['mean_return'])") == "1.0\n"
    assert cell("print(trainer.export('run', 'door.onnx'))").endswith("door.onnx\n")
    assert cell("run = make_run(); run.close()") == ""
