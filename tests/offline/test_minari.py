"""Reading datasets that Minari itself wrote."""

import json
import sys

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from offline.making import ring_of, usable

from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PLACE = spaces.Box(-99, 99, (1,), np.float64)
OBSERVATIONS = spaces.Dict(place=PLACE, note=spaces.Text(5), pair=spaces.Tuple([PLACE]))
ACTIONS = spaces.Discrete(3, start=4)


@pytest.fixture
def folder(tmp_path):
    """Episodes that terminate, time out, and stop with no flag."""
    episodes = []
    for first, ending in [(0, "terminations"), (10, "truncations"), (20, None)]:
        place = first + np.arange(3.0)[:, None]
        flags = {k: [False, k == ending] for k in ("terminations", "truncations")}
        masks = {"action_mask": np.int8([[1, 0, 0], [0, 1, 1], [0, 0, 0]])}
        seen = {"place": place, "note": ["a"] * 3, "pair": (-place,)}
        episodes.append(
            EpisodeBuffer(observations=seen, actions=[4, 6], rewards=[1, 2], infos=masks, **flags)
        )
    spaces_ = {"observation_space": OBSERVATIONS, "action_space": ACTIONS}
    minari.create_dataset_from_buffers("tests/walk-v0", episodes, **spaces_)
    return tmp_path / "minari/tests/walk-v0"


def test_episode_ends_and_final_observations(folder):
    ring = ring_of("tests/walk-v0")
    batch = usable(ring, steps=3)
    assert batch.action.tolist() == [0, 2] * 3 and batch.reward.tolist() == [2, 2] * 3
    assert batch.discount.tolist() == [0, 0, 0.25, 0.5, 0.25, 0.5]
    assert batch.next_obs["observation.pair.0"][:, 0].tolist() == [-2, -2, -12, -12, -22, -22]
    assert batch.obs["action_mask"][:2].tolist() == [[1, 0, 0], [0, 1, 1]]
    assert batch.next_obs["action_mask"].all()
    for path in (folder, folder / "data", folder / "data/main_data.hdf5"):
        assert ring_of(path).checksum == ring.checksum


def test_the_environments_order_of_keys_wins(folder):
    spec = EnvSpec.of(spaces.Dict([("place", PLACE), ("pair", spaces.Tuple([PLACE]))]), ACTIONS)
    assert usable(ring_of(folder, spec)).obs["observation.place"][:3, 0].tolist() == [0, 1, 10]


@pytest.mark.parametrize(
    ("observations", "actions", "says"),
    [
        (PLACE, ACTIONS, "its observations are Dict"),
        (OBSERVATIONS, spaces.Discrete(3), r"start=4\), but the environment's are Discrete\(3\)"),
        (OBSERVATIONS, spaces.Box(4, 6, ()), "its actions are Discrete"),
    ],
)
def test_other_spaces_are_refused(observations, actions, says, folder):
    with pytest.raises(ConfigError, match=says):
        ring_of(folder, EnvSpec.of(observations, actions))


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("episode_1/rewards", [1, np.nan], "in episode 1, 'rewards' holds NaN in row 1"),
        (
            "episode_2/observations/place",
            [[0.0], [1]],
            "'observations/place' has 2 rows, and 2 rew",
        ),
        ("episode_0/actions", [4, 7], "in episode 0, 'actions' holds 7 in row 1"),
        ("episode_1/actions", None, "episode 1 is missing or damaged.*actions"),
        ("episode_2", None, "episode 2 is missing"),
    ],
)
def test_bad_episodes_are_named(name, value, says, folder):
    with h5py.File(folder / "data/main_data.hdf5", "r+") as file:
        del file[name]
        file.update({} if value is None else {name: value})
    with pytest.raises(ConfigError, match=says):
        ring_of(folder)


def edit_metadata(folder, change):
    path = folder / "data/metadata.json"
    change(metadata := json.loads(path.read_text()))
    path.write_text(json.dumps(metadata))


@pytest.mark.parametrize("steps", [5, 7])
def test_a_wrong_total_is_refused(steps, folder):
    edit_metadata(folder, lambda metadata: metadata.update(total_steps=steps))
    with pytest.raises(ConfigError, match=f"hold 6 steps, and its metadata says {steps}"):
        ring_of(folder)


@pytest.mark.parametrize("name", ["main_data.hdf5", "metadata.json"])
def test_a_truncated_file_is_refused(name, folder):
    path = folder / "data" / name
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ConfigError, match="truncated or damaged"):
        ring_of(folder)


def test_the_environment_that_it_names_is_never_imported(folder, tmp_path, monkeypatch):
    (tmp_path / "named_by_data.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    named = {"id": "A-v0", "entry_point": "named_by_data:A", "additional_wrappers": []}
    edit_metadata(folder, lambda metadata: metadata.update(env_spec=json.dumps(named)))
    ring_of(folder)
    edit_metadata(folder, lambda metadata: metadata.pop("action_space"))
    with pytest.raises(ConfigError, match="has no 'action_space'"):
        ring_of(folder)
    assert "named_by_data" not in sys.modules


def test_a_missing_extra_gives_its_install_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ConfigError, match=r"pip install 'rl-trainer\[offline\]'"):
        ring_of(folder)
