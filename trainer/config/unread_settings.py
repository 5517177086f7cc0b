"""The settings that the first release wrote in config.gin, but did not send to its workers.

Its runs on worker processes were trained with the defaults of our own environments and wrappers,
whatever was bound, and they go on so.
"""

from collections.abc import Mapping

_WITH_WORKERS = ("@SubprocVecEnv", "@RayVecEnv")
_SINCE_THEN = "train_rl.unique_env_indices"  # a setting that every later config.gin has
_DEFAULTS = {
    "Atari.clip_reward": "True",
    "Atari.frame_skip": "4",
    "Atari.frame_stack": "4",
    "Atari.noop_max": "30",
    "Atari.screen_size": "84",
    "Atari.terminal_on_life_loss": "True",
    "BitFlip.n_bits": "15",
    "Doom.frame_stack": "4",
    "Doom.screen_size": "84",
    "FrameStack.n_frames": "4",
    "HideEntries.indices": "[]",
    "Maze.dead_ends": "False",
    "Maze.layout": "None",
    "Maze.layout_seed": "None",
    "Maze.noisy_tv": "False",
}


def unread_settings(stored: Mapping[str, str]) -> dict[str, str]:
    """For each of a run's stored settings that its workers never read, the value that they used."""
    if _SINCE_THEN in stored or stored.get("train_rl.vec_env_class") not in _WITH_WORKERS:
        return {}
    used = {name: _DEFAULTS.get(name.rpartition("/")[2], value) for name, value in stored.items()}
    return {name: value for name, value in used.items() if value != stored[name]}
