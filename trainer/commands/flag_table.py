"""Every flag: its type, its help, the commands that take it, and the setting that it binds."""

import dataclasses
from collections.abc import Callable

from absl import flags

COMMANDS = ("train", "check", "evaluate", "export", "sweep", "tune", "report")
_CONFIGURED = ("train", "check", "evaluate", "sweep", "tune")
_TRAINING = ("train", "check", "sweep", "tune")

_text = flags.DEFINE_string
_texts = flags.DEFINE_multi_string
_number = flags.DEFINE_integer
_switch = flags.DEFINE_boolean


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    define: Callable[..., object]  # absl's function for its type
    help: str
    commands: tuple[str, ...]
    binds: str | None = None  # a gin setting, over which the flag wins if it is given
    default: object = None
    aliases: tuple[str, ...] = ()


FLAGS = (
    Flag(
        "config_file",
        _texts,
        "a gin file, or a shipped one's name; repeatable",
        _CONFIGURED,
        default=[],
        aliases=("gin_files",),
    ),
    Flag(
        "config",
        _texts,
        "a gin binding, over the files; repeatable",
        _CONFIGURED,
        default=[],
        aliases=("gin_bindings",),
    ),
    Flag(
        "output_dir",
        _text,
        "the run's folder (default: a new one under runs/)",
        COMMANDS,
        binds="train_rl.output_dir",
    ),
    Flag(
        "train_batch_size",
        _number,
        "number of training environments",
        _TRAINING,
        binds="train_rl.n_envs",
        aliases=("n_envs", "num_env"),
    ),
    Flag(
        "eval_batch_size",
        _number,
        "number of evaluation environments",
        _CONFIGURED,
        binds="train_rl.n_eval_envs",
    ),
    Flag(
        "vec_env_class",
        _text,
        "SubprocVecEnv (default), ThreadedVecEnv, DummyVecEnv, NativeVecEnv or RayVecEnv",
        _CONFIGURED,
        binds="train_rl.vec_env_class",
    ),
    Flag(
        "ray_address",
        _text,
        "a Ray cluster's HOST:PORT, for sweep, tune or RayVecEnv",
        _CONFIGURED,
        binds="RayVecEnv.address",
    ),
    Flag("seed", _number, "the run's seed (default: 0)", _CONFIGURED, binds="train_rl.seed"),
    Flag(
        "device",
        _text,
        "auto (default), cpu, cuda, cuda:N or mps",
        _CONFIGURED,
        binds="train_rl.device",
    ),
    Flag(
        "num_threads",
        _number,
        "threads for the networks (default: chosen by size)",
        _CONFIGURED,
        binds="train_rl.num_threads",
    ),
    Flag(
        "async_mode",
        _switch,
        "collect the next rollout while learning from the last",
        _TRAINING,
        binds="train_rl.async_mode",
    ),
    Flag(
        "init_from",
        _text,
        "start a new run from this run's weights and normalisers",
        _TRAINING,
        binds="train_rl.init_from",
    ),
    Flag(
        "trajectory_dump_dir",
        _text,
        "also write the episodes as a Minari dataset",
        ("train", "check", "evaluate"),
        binds="train_rl.trajectory_dump_dir",
    ),
    Flag(
        "print_graphs",
        _switch,
        "check: also list what each compiled function watches and runs",
        ("check",),
        default=False,
    ),
    Flag(
        "checkpoint",
        _text,
        "evaluate, export: last, best or an epoch",
        ("evaluate", "export"),
        default="last",
    ),
    Flag("agent", _text, "export: whose policy, in a run with several agents", ("export",)),
    Flag(
        "episodes",
        _number,
        "evaluate: number of episodes",
        ("evaluate",),
        binds="train_rl.eval_episodes",
    ),
    Flag("video", _text, "evaluate: film one episode into a .gif or .mp4 file", ("evaluate",)),
    Flag(
        "watch", _switch, "evaluate: play in the environment's window", ("evaluate",), default=False
    ),
    Flag(
        "to",
        _text,
        "export: the .onnx or .h file to write; report: .html, .png or .csv",
        ("export", "report"),
    ),
    Flag(
        "metric", _text, "report: the tag to compare (default: the runs' best_metric)", ("report",)
    ),
    Flag("seeds", _text, "sweep: seeds such as 0,1,2 or 0-9 (default: the config's)", ("sweep",)),
    Flag(
        "grid",
        _texts,
        "sweep: values to try, as 'PPO.gamma=[0.9,0.99]'; repeatable",
        ("sweep",),
        default=[],
    ),
    Flag("index", _number, "sweep: run only this combination, counting from 0", ("sweep",)),
    Flag(
        "trials",
        _number,
        "tune: trials in the study, earlier ones included (default: 30)",
        ("tune",),
        default=30,
    ),
    Flag(
        "jobs",
        _number,
        "sweep, tune: runs at once (default: as the cores allow)",
        ("sweep", "tune"),
    ),
)


def define_flags(module_name: str) -> None:
    """Declare every flag to absl, as one of that module's."""
    for flag in FLAGS:
        flag.define(flag.name, flag.default, flag.help, module_name=module_name)
        for alias in flag.aliases:
            flags.DEFINE_alias(alias, flag.name, module_name=module_name)
