"""Short runs, through Python and through the command line."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

import trainer

ROOT = Path(__file__).parents[2]
ON_POLICY = ["PPO", "A2C", "REINFORCE", "AWR"]
ON_ROLLOUTS = [*ON_POLICY, "PQN", "LagrangianPPO"]
DISCRETE_ONLY, BOX_ONLY = ["DQN", "PQN"], ["DDPG", "TD3", "TQC", "TD7", "CrossQ"]
ALGORITHMS = [*ON_POLICY, *DISCRETE_ONLY, *BOX_ONLY, "SAC", "REDQ", "DroQ"]
PAIRS = [
    (name, discrete)
    for name in ALGORITHMS
    for discrete in (True, False)
    if name not in (BOX_ONLY if discrete else DISCRETE_ONLY)
]
RAINBOW = {"double": True, "dueling": True, "noisy": True, "n_quantiles": 5, "return_steps": 3}


def small(name, **settings):
    """The algorithm at a size that trains in a moment."""
    defaults = {"hidden_sizes": [16]}
    like = {"MAPPO": "PPO", "VDN": "PQN"}.get(name, name)
    if like in ON_ROLLOUTS:
        defaults |= {"n_steps": 16}
        defaults |= {"batch_size": 16, "n_epochs": 2} if like.endswith(("PPO", "PQN")) else {}
        defaults |= {"exploration_fraction": 0.5} if like == "PQN" else {}
        defaults |= {"cost_key": "is_success", "cost_limit": 3} if name == "LagrangianPPO" else {}
        defaults |= {
            "AWR": {"batch_size": 16, "critic_steps": 3, "actor_steps": 3, "buffer_size": 80}
        }.get(name, {})
    else:
        defaults |= {"batch_size": 16, "buffer_size": 90, "learning_starts": 20}
        defaults |= {"train_freq": 4, "gradient_steps": 2}
        defaults |= {"DQN": {"target_update_interval": 24, "exploration_fraction": 0.5}}.get(
            name, {}
        )
        defaults |= {"policy_delay": 3} if name in ("REDQ", "DroQ") else {}
        defaults |= {"embedding_size": 16, "target_update_interval": 9} if name == "TD7" else {}
        if name == "CrossQ":
            defaults |= {"critic_hidden_sizes": None, "renorm_warmup_steps": 20}
    return functools.partial(getattr(trainer, name), **defaults | settings)


def _short(settings):
    defaults = {"vec_env_class": "DummyVecEnv", "n_envs": 2, "steps_per_epoch": 64, "n_epochs": 3}
    defaults |= {"eval_every": 2, "eval_episodes": 3, "algorithm": small("PPO")}
    defaults["one_env_per_process"] = False  # which spares each run the trial
    if "env_name" not in settings:
        defaults["env_class"] = "support.envs:Walk"
    return defaults | settings


def train(folder, **settings):
    return trainer.train_rl(folder, **_short(settings))


def held(folder, **settings):
    """The run that `train` would train, as a `trainer.Run`."""
    return trainer.Run(folder, **_short(settings))


def weights_of(run):
    """A copy of the algorithm's parameters and buffers, the optimisers' included."""
    return {name: x.clone() for name, x in run.algorithm.state_dict().items()}


def metrics(folder, timing=False):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if timing or not k.startswith("timing/")} for row in rows]


def contents(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def start(*arguments, **options):
    """The real command, in a session of its own, so that its descendants can be found."""
    return subprocess.Popen(
        [sys.executable, ROOT / "rl_trainer.py", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def shared_files(pid):
    """What a process and its descendants have mapped in /dev/shm, with or without a name there.

    The folder itself also holds the files of whatever else runs on the machine.
    """
    root = psutil.Process(pid)
    maps = (m for one in (root, *root.children(recursive=True)) for m in one.memory_maps())
    return {m.path for m in maps if m.path.startswith("/dev/shm/")}


def survivors(process):
    """What is still running in the command's session, after a few seconds' grace."""

    def members():
        found = []
        for other in psutil.process_iter():
            try:
                if os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                    found.append(other)
            except (OSError, psutil.Error):
                continue
        return found

    for _ in range(100):
        if not (found := members()):
            break
        psutil.wait_procs(found, timeout=0.1)
    return found
