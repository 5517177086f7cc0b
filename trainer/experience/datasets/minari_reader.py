"""A Minari dataset, read through its library an episode at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.envs.spaces import Leaf
from trainer.envs.spec import MASK, EnvSpec
from trainer.envs.suites import explaining_missing_extras
from trainer.experience.batches import Transitions
from trainer.experience.datasets import values
from trainer.experience.datasets.base import BadDataError, Dataset
from trainer.experience.datasets.minari_writer import our_notes
from trainer.experience.datasets.values import Piece


class MinariEpisodes(Dataset):
    """The Minari dataset whose metadata.json is in `folder`."""

    def __init__(self, folder: Path) -> None:
        with explaining_missing_extras():
            import h5py  # noqa: F401
            from minari.dataset.minari_storage import MinariStorage

        metadata = MinariStorage.read_raw_metadata(folder)
        for name in ("observation_space", "action_space"):
            if name not in metadata:  # Minari would import the environment that it names.
                raise BadDataError(f"its metadata.json has no '{name}'")
        self._storage, self._notes = MinariStorage.read(folder), our_notes(metadata, folder)
        self.rows, self._episodes = int(metadata["total_steps"]), int(metadata["total_episodes"])
        if min(self.rows, self._episodes) <= 0:
            raise BadDataError("it holds no episodes")
        (first,) = self._storage.get_episodes([0])
        self.has_masks = MASK in (first.get("infos") or {})

    def spec(self, floats_are_choices: bool | None = None) -> EnvSpec:
        if self._notes:  # which also knows of stacked frames, and the order of a Dict's keys
            return EnvSpec(self._notes["spec"])
        spec = EnvSpec.of(self._storage.observation_space, self._storage.action_space)
        return spec.with_masks(self.has_masks and bool(spec.choices))

    def transitions(self, spec: EnvSpec) -> Iterator[Transitions]:
        self._check_spaces(spec)
        episodes, rows = iter(self._storage.get_episodes(range(self._episodes))), 0
        for number in range(self._episodes):
            try:
                episode = next(episodes)
                piece = self._read(episode, spec) if len(episode["rewards"]) else None
            except BadDataError as error:
                raise BadDataError(f"in episode {number}, {error}") from None
            except (OSError, KeyError, IndexError, AssertionError) as error:
                raise BadDataError(f"episode {number} is missing or damaged ({error})") from None
            rows += len(episode["rewards"])
            if piece and rows <= self.rows:
                yield piece
        if rows != self.rows:
            raise BadDataError(f"its episodes hold {rows} steps, and its metadata says {self.rows}")

    def _read(self, episode: dict[str, Any], spec: EnvSpec) -> Transitions:
        count = len(episode["rewards"])

        def piece(*path: Any, rows: int = count) -> Piece:
            array: Any = episode
            for key in path:
                array = array[key]
            name = "/".join(map(str, path))
            if (found := len(array) if np.ndim(array) else 0) != rows:
                raise BadDataError(f"'{name}' has {found} rows, and {count} rewards need {rows}")
            return Piece(name, np.asarray(array))

        seen = {
            leaf.name: values.observations(piece("observations", *leaf.path, rows=count + 1), leaf)
            for leaf in spec.observations
        }
        if spec.masked and self.has_masks:
            seen[MASK] = values.masks(piece("infos", MASK, rows=count + 1), spec)
        elif spec.mask_in_observation:
            seen[MASK] = spec.masks_in(seen)
        elif spec.masked:
            seen[MASK] = np.ones((count + 1, sum(spec.choices)), bool)
        obs, next_obs = {k: x[:-1] for k, x in seen.items()}, {k: x[1:] for k, x in seen.items()}
        # The declared spaces are the environment's, so an action outside them was clipped by it.
        pieces = [piece("actions", *leaf.path) for leaf in spec.actions]
        action = values.packed_actions(pieces, spec, obs.get(MASK), clip=True)
        terminated, truncated = (values.flags(piece(k)) for k in ("terminations", "truncations"))
        truncated[-1] = True
        reward, skipped = values.rewards(piece("rewards")), np.zeros(count, bool)
        return Transitions(
            obs, action, reward, terminated, truncated & ~terminated, skipped, next_obs
        )

    def _check_spaces(self, spec: EnvSpec) -> None:
        own = self.spec()
        for part, found, needed in (
            ("observation", own.observations, spec.observations),
            ("action", own.actions, spec.actions),
        ):
            by_path = {leaf.path: leaf for leaf in found}
            if set(by_path) != {leaf.path for leaf in needed} or not all(
                _is_alike(by_path[leaf.path], leaf, part == "action") for leaf in needed
            ):
                theirs, ours = (
                    " ".join(str(getattr(one, f"{part}_space")).split()) for one in (own, spec)
                )
                raise BadDataError(f"its {part}s are {theirs}, but the environment's are {ours}")


def _is_alike(found: Leaf, needed: Leaf, is_action: bool) -> bool:
    """The bounds of Box observations may differ, as between training and evaluation."""
    if found.shape != needed.shape or (is_action and found.kind != needed.kind):
        return False
    if not is_action and "box" in (found.kind, needed.kind):
        return True
    return np.allclose(found.low, needed.low) and np.allclose(found.high, needed.high)
