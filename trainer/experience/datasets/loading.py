"""Fill the ring from a dataset, and set a part of it aside."""

import collections
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainer.envs.spec import EnvSpec
from trainer.experience.batches import Transitions
from trainer.experience.datasets.base import BadDataError, Dataset
from trainer.experience.datasets.values import Piece
from trainer.experience.ring import Experience
from trainer.system.progress import Bar, is_terminal

_LOG_SECONDS = 30  # between lines of progress, where there is no terminal
_OUT_OF_REACH = (
    "and where a Box has no limit, this algorithm's policy reaches only about 14. Give the action "
    "space finite limits"
)


def load(
    dataset: Dataset,
    spec: EnvSpec,
    experience: Experience,
    own_form: Callable[[np.ndarray], np.ndarray],
) -> str:
    """Fill the ring, and return the data's checksum. `own_form` gives actions the head's form."""
    digests: dict[str, Any] = collections.defaultdict(hashlib.sha256)

    def pieces(bar: Bar) -> Iterator[Transitions]:
        for piece in dataset.transitions(spec):
            # One digest for each column, so that the sizes of the pieces do not matter.
            ends = (piece.terminated | piece.truncated) & ~piece.skipped
            columns = {k: x for k, x in piece._asdict().items() if not isinstance(x, dict)}
            columns |= piece.obs | {f"final {k}": x[ends] for k, x in piece.next_obs.items()}
            for name, column in columns.items():
                digests[name].update(np.ascontiguousarray(column))
            action = own_form(piece.action)
            Piece("actions", piece.action, bar.n).refuse(np.isnan(action), _OUT_OF_REACH)
            yield piece._replace(action=action)
            bar.update(len(piece.reward))

    seconds = 0 if is_terminal(sys.stderr) else _LOG_SECONDS
    options: Any = {"unit": " rows", "unit_scale": True, "delay": seconds, "mininterval": seconds}
    with Bar(desc="Loading the dataset", total=dataset.rows, leave=False, **options) as bar:
        experience.fill(pieces(bar), dataset.rows)
    if experience.flags("skipped").all():
        raise BadDataError(
            "no row has a successor, because every episode times out in its first row. Add "
            "'next_observations'"
        )
    return hashlib.sha256(b"".join(digests[name].digest() for name in sorted(digests))).hexdigest()


def hold_out(experience: Experience, share: float) -> np.ndarray:
    """Keep about `share` of a one-environment ring from every sampler, and return its indices.

    They are whole episodes, unless those would be most of the data, and then the last rows. The
    choice depends on the data alone, so that losses compare across seeds.
    """
    usable = (~experience.flags("skipped")).nonzero()[0]
    if len(usable) < 2:
        raise BadDataError("one transition is too few to hold any out. Set train_rl.held_out = 0")
    ends = experience.flags("terminated") | experience.flags("truncated")
    episode = (np.cumsum(ends) - ends)[usable]
    sizes = np.bincount(episode)
    order = np.random.default_rng(0).permutation(sizes.nonzero()[0])
    shares = np.cumsum(sizes[order]) / len(usable)
    last = int(np.abs(shares - share).argmin())
    if shares[last] <= 0.5:
        held = usable[np.isin(episode, order[: last + 1], kind="table")]
    else:
        held = usable[-max(int(share * len(usable)), 1) :]
    experience.set_aside(held)
    return held
