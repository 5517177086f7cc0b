"""Train a reinforcement-learning agent from a gin file.

usage: python rl_trainer.py [COMMAND] --flags      (once installed: rl-trainer [COMMAND] --flags)
  as in: python rl_trainer.py --config_file=ppo_acrobot.gin --config='PPO.gamma = 0.98'
commands:
  train      the default; an existing run resumes
  check      validate the config and the environment, and print what would run
  evaluate   print a run's score as JSON
  export     write a run's policy as an ONNX file
  sweep      train every combination of --seeds and --grid, several at once
  tune       search for hyperparameters, and write best.gin
  report     compare the runs under some folders: report FOLDER... --to=report.html
"""

import sys

from absl import flags

from trainer.commands import cli

flags.DEFINE_multi_string("config_file", [], "a gin file, or a shipped one's name; repeatable")
flags.DEFINE_multi_string("config", [], "a gin binding, over the files; repeatable")
flags.DEFINE_string("output_dir", None, "the run's folder (default: a new one under runs/)")
flags.DEFINE_integer("train_batch_size", None, "number of training environments")
flags.DEFINE_integer("eval_batch_size", None, "number of evaluation environments")
flags.DEFINE_string(
    "vec_env_class",
    None,
    "SubprocVecEnv (default), ThreadedVecEnv, DummyVecEnv, NativeVecEnv or RayVecEnv",
)
flags.DEFINE_string("ray_address", None, "a Ray cluster's HOST:PORT, for sweep, tune or RayVecEnv")
flags.DEFINE_integer("seed", None, "the run's seed (default: 0)")
flags.DEFINE_string("device", None, "auto (default), cpu, cuda, cuda:N or mps")
flags.DEFINE_integer("num_threads", None, "threads for the networks (default: chosen by size)")
flags.DEFINE_boolean("async_mode", None, "collect the next rollout while learning from the last")
flags.DEFINE_string("init_from", None, "start a new run from this run's weights and normalisers")
flags.DEFINE_string("trajectory_dump_dir", None, "also write the episodes as a Minari dataset")
flags.DEFINE_string("checkpoint", "last", "evaluate, export: last, best or an epoch")
flags.DEFINE_integer("episodes", None, "evaluate: number of episodes")
flags.DEFINE_string("video", None, "evaluate: film one episode into a .gif or .mp4 file")
flags.DEFINE_string("to", None, "export: the .onnx file to write; report: .html, .png or .csv")
flags.DEFINE_string("metric", None, "report: the tag to compare (default: the runs' best_metric)")
flags.DEFINE_string("seeds", None, "sweep: seeds such as 0,1,2 or 0-9 (default: the config's)")
flags.DEFINE_multi_string("grid", [], "sweep: values to try, as 'PPO.gamma=[0.9,0.99]'; repeatable")
flags.DEFINE_integer("index", None, "sweep: run only this combination, counting from 0")
flags.DEFINE_integer("trials", 30, "tune: trials in the study, earlier ones included (default: 30)")
flags.DEFINE_integer("jobs", None, "sweep, tune: runs at once (default: as the cores allow)")

flags.DEFINE_alias("gin_files", "config_file")
flags.DEFINE_alias("gin_bindings", "config")
flags.DEFINE_alias("n_envs", "train_batch_size")
flags.DEFINE_alias("num_env", "train_batch_size")


def main() -> None:
    cli.run(sys.modules[__name__])


if __name__ == "__main__":
    main()
