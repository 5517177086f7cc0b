"""Reading .npz and .hdf5 files."""

import tracemalloc
import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from offline.making import held_offline, played, ring_of, saved, train_offline, usable

from support.envs import Walk
from trainer.envs.spec import EnvSpec
from trainer.errors import ConfigError
from trainer.experience.datasets import arrays as arrays_module
from trainer.experience.datasets.loading import hold_out
from trainer.experience.samplers import Uniform

BOX = EnvSpec.of(Walk.observation_space, Walk(False).action_space)
DISCRETE = EnvSpec.of(Walk.observation_space, spaces.Discrete(3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.npz"


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def assert_holds(batch, data, rows):
    goes_on = ~data["terminals"][rows]
    assert np.array_equal(batch.obs["observation"], data["observations"][rows])
    assert np.array_equal(batch.action, data["actions"][rows])
    assert np.array_equal(batch.reward, data["rewards"][rows].astype(np.float32))
    assert np.array_equal(batch.discount, 0.5 * goes_on)
    following = data["next_observations"][rows][goes_on]
    assert np.array_equal(batch.next_obs["observation"][goes_on], following)


@pytest.mark.parametrize("seed", range(12))
def test_every_transition_is_read_whatever_the_pieces_and_the_ring(seed, path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(arrays_module, "_PIECE_BYTES", int(rng.choice([1, 100, 700, 10**6])))
    count, n_envs = int(rng.integers(5, 80)), int(rng.choice([1, 1, 3, 8]))
    data = played(Walk(False, limit=rng.integers(2, 9)), count, seed)
    assert_holds(usable(ring_of(saved(path, data), BOX, n_envs)), data, slice(None))
    assert_holds(usable(ring_of(saved(path, without(data, "timeouts")), BOX, n_envs)), data, ...)

    order = rng.permutation(count)
    ring = ring_of(saved(path, {name: x[order] for name, x in data.items()}), BOX, n_envs)
    assert_holds(usable(ring), data, order)

    has_successor = data["terminals"] | ~(data["timeouts"] | (np.arange(count) == count - 1))
    ring = ring_of(saved(path, without(data, "next_observations")), BOX, n_envs)
    assert_holds(usable(ring), data, has_successor)


@pytest.mark.parametrize(
    ("dropped", "rewards", "discounts", "reached"),
    [
        ("nothing", [3, 4, 4, 8, 32, 32], [1, 2, 4, 0, 2, 4], [9, 9, 9, 0, 7, 7]),
        ("timeouts", [3, 4, 4, 8, 32, 32], [1, 2, 4, 0, 2, 4], [9, 9, 9, 0, 7, 7]),
        ("next_observations", [2, 2, 8, 16], [2, 4, 0, 4], [3, 3, 0, 6]),
    ],
)
def test_a_return_stops_where_its_episode_does(dropped, rewards, discounts, reached, path):
    data = {
        "observations": [1.0, 2, 3, 4, 5, 6],
        "next_observations": [2.0, 3, 9, 8, 6, 7],
        "actions": [0, 1, 0, 1, 0, 1],
        "rewards": [1, 2, 4, 8, 16, 32],
        "terminals": [0, 0, 0, 1, 0, 0],
        "timeouts": [0, 0, 1, 1, 0, 0],
    }
    batch = usable(ring_of(saved(path, without(data, dropped))), steps=3)
    assert batch.reward.tolist() == rewards and (8 * batch.discount).tolist() == discounts
    assert (batch.next_obs["observation"][:, 0] * (batch.discount > 0)).tolist() == reached


def test_ordinary_ways_of_saving_give_the_same_data(path, tmp_path):
    data = played()
    expected = ring_of(saved(path, data), DISCRETE).checksum
    columns = ("actions", "rewards", "terminals", "timeouts")
    for variant in [
        {name: x.astype(np.float64) for name, x in data.items()},
        {name: x.astype(">f8") for name, x in data.items()},
        {name: np.asfortranarray(x) for name, x in data.items()},
        data | {name: data[name][:, None] for name in columns},
        data | {name: data[name].astype(np.int8) for name in ("actions", "terminals")},
        data | {"infos": np.array([{}] * 150), "seed": 3, "name": "walk"},
    ]:
        assert ring_of(saved(path, variant), DISCRETE).checksum == expected
    np.savez_compressed(path, **data)
    with pytest.importorskip("h5py").File(tmp_path / "data.h5", "w") as file:
        file.update(data | {"infos/qpos": np.zeros(7), "metadata/algorithm": "SAC"})
    assert ring_of(path, DISCRETE).checksum == ring_of(tmp_path / "data.h5").checksum == expected
    for name in data:
        changed = data[name].copy()
        last = np.flatnonzero(data["timeouts"] & ~data["terminals"])[0]
        changed[last - (name == "timeouts")] = not changed[last - (name == "timeouts")].any()
        assert ring_of(saved(path, data | {name: changed}), DISCRETE).checksum != expected


def put(name, place, value):
    def change(data):
        data[name] = data[name].astype(float)
        data[name][place] = value

    return change


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda d: d.pop("rewards"), "no array 'rewards'. It holds 'actions', "),
        (lambda d: d.update(dones=d.pop("terminals")), "no array 'terminals'. If 'dones' is"),
        (lambda d: d.update(action=d.pop("actions")), "no array 'actions'. If 'action' is"),
        (lambda d: d.update(truncations=d.pop("timeouts")), "If 'truncations' is that array"),
        (lambda d: d.update(next_obs=d.pop("next_observations")), "If 'next_obs' is that array"),
        (lambda d: d.update(Truncation=d.pop("timeouts")), "If 'Truncation' is that array"),
        (lambda d: d.update(next_obses=d.pop("next_observations")), "If 'next_obses' is that"),
        (
            lambda d: d.pop("next_observations").any() and d.update(dones=d.pop("timeouts")),
            "'dones' ends an episode in row",
        ),
        (lambda d: d.update(actions=d["actions"][1:]), "'actions' has 149 rows, but 'rewards' has"),
        (lambda d: d.update({k: x[:0] for k, x in d.items()}), "holds no rows"),
        (lambda d: d.update(rewards=d["rewards"].astype(str)), "'rewards' holds <U"),
        (lambda d: d.update(rewards=d["actions"]), "each row of 'rewards' has shape (2,)"),
        (
            lambda d: d.update(observations=d["actions"]),
            "has shape (2,), but the observation space",
        ),
        (lambda d: d.update({"observations/x": d.pop("observations")}), "space needs ['observ"),
        (put("observations", (117, 2), np.nan), "'observations' holds NaN in row 117, entry 2"),
        (put("next_observations", (149, 0), np.inf), "'next_observations' holds inf in row 149"),
        (put("rewards", 64, np.nan), "'rewards' holds NaN in row 64,"),
        (put("rewards", 64, 1e300), "row 64, which is too large for float32"),
        (put("actions", (80, 1), np.nan), "'actions' holds NaN in row 80, entry 1"),
        (put("actions", (80, 1), 3.1), "'actions' holds 3.1 in row 80, entry 1, which is outside"),
        (put("terminals", 99, 0.99), "'terminals' holds 0.99 in row 99, and a flag is 0 or 1"),
    ],
)
def test_bad_data_is_named_with_its_array_and_row(change, says, path, monkeypatch):
    monkeypatch.setattr(arrays_module, "_PIECE_BYTES", 1000)
    change(data := played(Walk(False)))
    with pytest.raises(ConfigError) as raised:
        ring_of(saved(path, data), BOX)
    assert str(path) in str(raised.value) and says in str(raised.value)


@pytest.mark.parametrize("value", [3, -1, 0.5])
def test_a_discrete_action_outside_its_space_is_refused(value, path):
    put("actions", 7, value)(data := played())
    with pytest.raises(ConfigError, match=r"in row 7, which is outside .* Discrete\(3\)"):
        ring_of(saved(path, data), DISCRETE)


class Announces:
    def __reduce__(self):
        return print, ("unpickled",)


def test_nothing_is_unpickled(path, capsys):
    with pytest.raises(ConfigError, match="'actions' holds Python objects"):
        ring_of(saved(path, played() | {"actions": np.array([Announces()] * 150)}))
    ring_of(saved(path, played() | {"infos": np.array([Announces()])}))
    assert "unpickled" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5"])
def test_a_file_cut_anywhere_is_refused(name, tmp_path):
    np.savez(tmp_path / "data.npz", **played())
    with pytest.importorskip("h5py").File(tmp_path / "data.hdf5", "w") as file:
        file.update(played())
    whole = (path := tmp_path / name).read_bytes()
    for size in np.linspace(0, len(whole) - 1, 25).astype(int):
        path.write_bytes(whole[:size])
        with pytest.raises(ConfigError, match="truncated or damaged"):
            ring_of(path)


def test_damage_inside_an_npz_file_names_the_array(path, tmp_path):
    whole = bytearray(saved(path, played()).read_bytes())
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "cut.npz", "w") as cut:
        for name in source.namelist():
            cut.writestr(name, source.read(name)[: -80 if name == "rewards.npy" else None])
    with pytest.raises(ConfigError, match="'rewards' is truncated, at row 140"):
        ring_of(tmp_path / "cut.npz")
    whole[600] ^= 1
    path.write_bytes(whole)
    with pytest.raises(ConfigError, match="damaged.*observations"):
        ring_of(path)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("dta.npz", "Did you mean 'data.npz'?"),
        (".", "no Minari dataset"),
        ("data.csv", "an .npz file or an .hdf5 file"),
        ("D4RL/door/human-v2", "minari download D4RL/door/human-v2"),
    ],
)
def test_what_is_no_dataset(name, says, path, monkeypatch):
    monkeypatch.chdir(saved(path, played()).parent)
    path.with_suffix(".csv").touch()
    with pytest.raises(ConfigError) as raised:
        ring_of(name)
    assert says in str(raised.value)


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([0, 2, 1], spaces.Discrete(3)),
        ([[1.0], [0.0], [1.0]], spaces.Discrete(2)),
        ([-1, 1, 1], spaces.Discrete(3, start=-1)),
        ([[0, 3], [1, 1], [0, 2]], spaces.MultiDiscrete([2, 4])),
        ([-2.0, 2.0, 0.0], spaces.Box(-2, 2, (1,))),
        ([20.0, 30.0, 40.0], spaces.Box(20, 40, (1,))),
        ([0.0, 50.0, 100.0], spaces.Box(0, 100, (1,))),
        ([1.0, 3.0, 5.0], spaces.Discrete(6)),
        ([[0, 7], [0.5, 9], [0.25, 8]], spaces.Box(np.float32([0, 7]), np.float32([0.5, 9]))),
    ],
)
def test_the_action_space_comes_from_the_values(actions, space, path):
    ring = ring_of(saved(path, played(rows=3) | {"actions": actions}))
    assert ring.spec.action_space == space
    assert np.ravel(ring.spec.unpack(usable(ring).action)).tolist() == np.ravel(actions).tolist()


def test_whole_floats_are_amounts_to_td3_and_integers_get_a_way_out(path, tmp_path):
    saved(path, played() | {"actions": np.arange(150.0) % 3})
    with held_offline(tmp_path / "floats", path, "TD3") as run:
        assert run.policy.action_space == spaces.Box(0, 2, (1,))
    saved(path, played() | {"actions": np.arange(150) % 3})
    with pytest.raises(ConfigError, match="Use @BC, @CQL or @IQL, or .* store them as floats"):
        held_offline(tmp_path / "integers", path, "TD3")


def test_a_stored_run_that_read_floats_as_choices_goes_on_so(path, tmp_path, monkeypatch):
    saved(path, played() | {"actions": 20 + 10 * (np.arange(150.0) % 3)})
    with monkeypatch.context() as patch:
        spec = arrays_module.Arrays.spec
        patch.setattr(arrays_module.Arrays, "spec", lambda self, _: spec(self, True))
        train_offline(tmp_path / "run", path, n_epochs=1)
    with held_offline(tmp_path / "run", path, n_epochs=2) as run:
        assert run.train_epoch()["epoch"] == 2 and run.policy.action_space == spaces.Discrete(41)


def test_a_constant_float64_action_lies_in_its_own_space(path):
    ring = ring_of(saved(path, played(rows=3) | {"actions": [[0.1, 1e6 + 0.03]] * 3}))
    assert np.allclose(usable(ring).action, [0.1, 1e6])


def test_nested_observations_masks_and_a_start(path, caplog):
    rng, data = (
        np.random.default_rng(0),
        without(played(rows=20), "observations", "next_observations"),
    )
    seen = {
        "eye": rng.integers(256, size=(21, 8, 8, 3), dtype=np.uint8),
        "arm/0": np.arange(21) + 5,
    }
    masks = (rng.random((21, 3)) < 0.3) | (np.arange(3) == np.append(data["actions"], 0)[:, None])
    for name, x in {f"observations/{k}": x for k, x in seen.items()}.items():
        data |= {name: x[:-1], f"next_{name}": x[1:]}
    data |= {"actions": data["actions"] + 7, "action_masks": masks[:-1]}
    eye, arm = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Tuple([spaces.Discrete(21, start=5)])
    spec = EnvSpec.of(spaces.Dict(eye=eye, arm=arm), spaces.Discrete(3, start=7)).with_masks(True)

    batch = usable(ring_of(saved(path, data), spec))
    assert np.array_equal(batch.next_obs["observation.eye"], seen["eye"][1:])
    assert np.array_equal(batch.obs["observation.arm.0"], seen["arm/0"][:-1])
    assert np.array_equal(batch.action, data["actions"] - 7)
    ends = data["terminals"] | data["timeouts"] | (np.arange(20) == 19)
    assert np.array_equal(batch.next_obs["action_mask"], masks[1:] | ends[:, None])
    assert ring_of(saved(path, without(data, "action_masks"))).spec.observation_space["eye"] == eye

    data["action_masks"][4] = np.arange(3) != batch.action[4]
    assert usable(ring_of(saved(path, data), spec)).obs["action_mask"][4].all()
    assert "its mask forbids, first in row 4" in caplog.text


@pytest.mark.parametrize("n_envs", [1, 3])
def test_stacks_are_stored_as_frames_and_read_back_whole(n_envs, path, monkeypatch):
    monkeypatch.setattr(arrays_module, "_PIECE_BYTES", 3000)
    frames = np.random.default_rng(0).integers(256, size=(200, 3, 3), dtype=np.uint8)
    data = played(rows=100)
    newest = (
        3
        + np.arange(100)
        + 4 * np.cumsum(np.append(0, (data["terminals"] | data["timeouts"])[:-1]))
    )
    stacks = newest[:, None] - np.arange(4)[::-1]
    data |= {"observations": frames[stacks], "next_observations": frames[stacks + 1]}
    ring = ring_of(saved(path, data), None, n_envs, ["observation"])
    assert_holds(usable(ring), data, ...)
    assert np.count_nonzero(ring._stacks["observation"].whole.entries) < 25


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_file_is_read_once_and_never_held_in_memory(save, path, tmp_path, monkeypatch):
    rows, read, plain = 40_000, [], zipfile.ZipExtFile.read
    apart = {"observations": np.zeros((rows, 50)), "next_observations": np.ones((rows, 50))}
    save(path, **{k: np.zeros(rows, bool) for k in ("actions", "rewards", "terminals")}, **apart)
    monkeypatch.setattr(arrays_module, "_PIECE_BYTES", 200_000)
    monkeypatch.setattr(
        zipfile.ZipExtFile, "read", lambda *a: (read.append(len(data := plain(*a))), data)[1]
    )
    tracemalloc.start()
    ring = ring_of(path, folder=tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6 and 32e6 < sum(read) < 33e6
    assert usable(ring).next_obs["observation"].all()


@pytest.mark.parametrize("episodes", [1, 4, 40])
def test_what_is_held_out_reaches_no_batch(episodes, path):
    number = np.arange(400.0)
    data = {"observations": number, "actions": number % 2, "rewards": np.zeros(400)}
    data |= {"terminals": (number + 1) % (400 // episodes) == 0}
    ring = ring_of(saved(path, data))
    held = hold_out(ring, 0.1)
    assert len(held) == {1: 40, 4: 100, 40: 40}[episodes]
    assert episodes == 1 or len(set(held // (400 // episodes))) == len(held) * episodes // 400
    assert np.array_equal(ring.batch(held, 0.5).obs["observation"][:, 0], held)

    sampler = Uniform()
    sampler.rng = np.random.default_rng(0)
    assert set(sampler.choose(ring, 10_000)) == set(range(400)) - set(held)
    ring._flat["reward"].put(held, 1)
    assert not usable(ring, steps=5).reward.any()
