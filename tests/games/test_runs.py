"""Backends, resuming, commands and stored policies, with several agents."""

import functools
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd
from pettingzoo.utils import BaseParallelWrapper
from PIL import Image

import trainer
from support import games
from support.onnx_models import session_of
from support.runs import ROOT, held, metrics, small, train
from trainer.run.games.game_cycle import GameCycle
from trainer.run.games.self_play import rating_change

MEMORY = {"recurrent": "gru", "recurrent_size": 4, "sequence_length": 4}
POOL = functools.partial(trainer.OpponentPool, size=3, snapshot_every=40, games_per_opponent=2)
RATE = {"learning_rate": trainer.linear(1e-2)}
CASES = {
    "self-play": {
        "env_class": games.Nim,
        "algorithm": small("PPO", **MEMORY, **RATE),
        "self_play": POOL,
    },
    "two rings": {
        "env_class": games.Nim,
        "algorithm": small("DQN", sampler=trainer.Prioritized, return_steps=2),
        "teams": {"first": ["player_0"], "second": ["player_1"]},
        "self_play": POOL,
    },
    "VDN": {
        "env_class": games.Shifts,
        "algorithm": small("VDN", **MEMORY),
        "fixed_agents": {"worker_0": "random"},
    },
    "MAPPO": {
        "env_class": games.Shifts,
        "env_kwargs": {"discrete": False},
        "algorithm": small("MAPPO", use_sde=True, sde_sample_freq=3),
        "normalize_observations": True,
        "normalize_rewards": True,
    },
}


class CrashError(Exception):
    pass


@pytest.mark.parametrize("case", CASES)
def test_a_game_resumes_exactly(case, tmp_path, monkeypatch, caplog):
    settings = CASES[case] | {"n_epochs": 4, "eval_every": 4}
    settings["accelerate"] = case in ("self-play", "VDN")
    train(tmp_path / "whole", **settings)
    pending, collect = {128: True, 154: True, 230: False}, GameCycle.collect

    def disturbed(self, stop):
        collect(self, stop)
        if self.steps_taken in pending:
            if not pending.pop(self.steps_taken):
                raise CrashError
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(GameCycle, "collect", disturbed)
    while pending:
        with pytest.raises((SystemExit, CrashError)):
            train(tmp_path / "parts", **settings)
    train(tmp_path / "parts", **settings)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    last = [max(x.glob("checkpoints/*/policy.*")).read_bytes() for x in tmp_path.iterdir()]
    assert last[0] == last[1]
    assert "eager" not in caplog.text and "new episodes" not in caplog.text


@pytest.mark.parametrize("game", [games.Nim, games.Messengers])
def test_every_backend_gives_the_same_run(game, tmp_path):
    runs = []
    for backend in ("DummyVecEnv", "SubprocVecEnv", "ThreadedVecEnv"):
        train(tmp_path / backend, env_class=game, vec_env_class=backend, accelerate=False)
        runs.append(metrics(tmp_path / backend))
    assert runs[0] == runs[1] == runs[2]


def test_a_run_goes_on_with_new_episodes_if_it_must(tmp_path, caplog):
    settings = {"env_class": games.Nim, "accelerate": False, "algorithm": small("DQN")}
    train(tmp_path, **settings, n_epochs=1)
    train(tmp_path, **settings, restore_envs=False)
    assert "2 of 2 environments start new episodes" in caplog.text and len(metrics(tmp_path)) == 3


@pytest.fixture(scope="module")
def shifts(tmp_path_factory):
    """A run with two teams, in which worker_1 has learned to differ from its teammate."""
    folder = tmp_path_factory.mktemp("shifts")
    settings = {"teams": {"day": ["worker_[01]"], "late": "worker_2"}, "eval_video": True}
    algorithm = small(
        "PPO", learning_rate=1e-2, gamma=0, batch_size=128, hidden_sizes=[32], activation="relu"
    )
    train(
        folder,
        env_class=games.Shifts,
        algorithm=algorithm,
        n_envs=16,
        n_epochs=1,
        steps_per_epoch=6144,
        **settings,
    )
    return folder


def test_evaluate_scores_each_team_and_films_to_the_last_step(shifts, cli):
    status, out, _ = cli("evaluate", f"--output_dir={shifts}", "--episodes=5", "--video=a.gif")
    score = json.loads(out)
    assert status == 0 and score["teams"] == {"day": 4, "late": 3} and len(score["returns"]) == 5
    assert Image.open("a.gif").n_frames == 7


def test_an_episode_that_is_cut_off_counts_with_its_returns_so_far(shifts):
    assert trainer.evaluate(shifts, 2, eval_max_steps=4)["teams"] == {"day": 3, "late": 1}


def test_export_and_load_policy_take_an_agent(shifts, cli):
    assert cli("export", f"--output_dir={shifts}", "--to=a.onnx", "--agent=worker_1")[0] == 0
    session = session_of("a.onnx")
    (actions,) = session.run(None, {"observation": np.array([[1], [-1]], np.float32)})
    assert actions.tolist() == [0, 1]
    status, _, err = cli("export", f"--output_dir={shifts}", "--to=a.onnx")
    assert status == 2 and "worker_0, worker_1, worker_2" in err
    with pytest.raises(trainer.ConfigError, match="Did you mean 'worker_2'"):
        trainer.load_policy(shifts, agent="worker2")
    assert trainer.load_policy(shifts, agent="worker_1").value([1.0]) == pytest.approx(1, abs=0.3)


def test_a_saved_run_plays_as_a_fixed_agent_and_starts_another(shifts, tmp_path):
    settings = {"env_class": games.Shifts, "n_epochs": 1, "accelerate": False}
    train(tmp_path / "a", fixed_agents={"worker_[12]": shifts}, **settings)
    assert trainer.load_policy(tmp_path / "a").act([1.0]) in (0, 1)  # It has only worker_0.

    seen = []

    class Watched(games.Shifts):
        def rewards(self, actions):
            seen.append(super().rewards(actions))
            return seen[-1]

    trainer.evaluate(tmp_path / "a", 4, env_class=Watched)
    assert {step.get(agent, 1) for step in seen for agent in ("worker_1", "worker_2")} == {1}

    settings |= {"teams": {"a": ["worker_[01]"], "b": ["worker_2"]}, "init_from": shifts}
    settings["algorithm"] = small("PPO", hidden_sizes=[32], activation="relu")
    with pytest.raises(trainer.ConfigError, match="has no team of worker_0, worker_2"):
        train(tmp_path / "b", **settings | {"teams": {"a": "worker_[02]", "b": "worker_1"}})
    with held(tmp_path / "b", **settings) as run:
        assert run.evaluate(3)["teams"] == {"a": 4, "b": 3}
        assert [policy.act([1.0]) for policy in run.policies.values()] == [1, 0, 1]
        assert list(run.algorithms) == ["a", "b"]


def test_a_function_gets_the_mask_and_its_name_and_each_seat_gets_a_turn(tmp_path):
    calls = set()

    def opponent(observation, agent, action_mask):
        assert (action_mask == observation["action_mask"]).all()
        calls.add(agent)
        return 0

    settings = {"env_class": games.Nim, "env_kwargs": {"piles": [1]}, "accelerate": False}
    train(tmp_path, n_epochs=1, self_play=POOL, **settings)
    assert trainer.evaluate(tmp_path, 4)["returns"] == [-1, 1, -1, 1]
    trainer.evaluate(tmp_path, 4, eval_fixed_agents={"*": opponent}, eval_env_kwargs={"piles": [6]})
    assert calls == {"player_0", "player_1"}


def test_ratings_follow_elo():
    assert rating_change(1000, 1000, 1) == 8 and rating_change(1000, 1000, 0.5) == 0
    assert rating_change(1400, 1000, 0) == pytest.approx(-16 * 10 / 11)


@pytest.mark.parametrize(
    "maker",
    [
        "env_v0:env",
        "env_action_mask_info_v0:env",
        "env_action_mask_obs_v0:env",
        "env_cust_agentid_v0:env",
        "parallel_v0:parallel_env",
        "parallel_cust_agentid_v0:parallel_env",
    ],
)
def test_pettingzoos_generated_agents_run_in_seats(maker, tmp_path):
    seats = trainer.Seats, {"count": 40, "observation_size": 64, "n_actions": 10}
    settings = {"env_class": f"pettingzoo.test.example_envs.generated_agents_{maker}"}
    settings |= {"accelerate": False, "eval_every": 0, "n_envs": 1, "n_epochs": 1}
    steps = 128 if "parallel" in maker else 640
    train(tmp_path, wrappers=[seats], steps_per_epoch=steps, algorithm=small("A2C"), **settings)
    assert metrics(tmp_path)[0]["gradient_steps"] > 0


def test_a_sweep_and_its_report(cli):
    Path("a.gin").write_text(
        "train_rl.env_name = 'classic/rps_v2'\ntrain_rl.total_steps = 64\ntrain_rl.n_envs = 2\n"
        "train_rl.vec_env_class = @DummyVecEnv\ntrain_rl.accelerate = False\nPPO.n_steps = 16\n"
        "train_rl.best_metric = 'eval/team/player/episode_return'\n"
    )
    swept = cli("sweep", "--config_file=a.gin", "--seeds=0", "--output_dir=s")
    for status, out, err in (swept, cli("report", "--output_dir=s", "--to=a.csv")):
        assert status == 0 and "rps_v2, by eval/team/player/episode_return" in out + err
    assert len(Path("a.csv").read_text().splitlines()) == 2


def test_a_person_plays_in_the_terminal(tmp_path):
    train(tmp_path, env_name="classic/tictactoe", n_epochs=1, eval_every=0, accelerate=False)
    typed = "x\n" + "\n".join("123456789") * 5
    command = [sys.executable, ROOT / "examples" / "play.py", tmp_path]
    out = subprocess.check_output(command, input=typed, text=True)
    assert "1 2 3\n4 5 6\n7 8 9" in out and "Choose one of 1, 2" in out
    assert out.splitlines()[-1] in ("You win.", "You lose.", "A draw.")


def test_attributes_that_share_a_name_with_the_api_are_left_alone(tmp_path):
    class Namesakes(games.Messengers):
        def reset(self, seed=None, options=None):
            self.state = self.last = self.action_masks = {}
            return super().reset(seed)

    assert train(
        tmp_path, env_class=Namesakes, algorithm=small("MAPPO"), accelerate=False, n_epochs=1
    )


class Counting(BaseParallelWrapper):
    """Keeps statistics as a normalising wrapper does, and tells each agent their count."""

    def __init__(self, env):
        super().__init__(env)
        self.obs_rms, self.update_running_mean = RunningMeanStd(shape=(1,)), True

    def step(self, actions):
        *result, infos = self.env.step(actions)
        if self.update_running_mean:
            self.obs_rms.update(np.ones((1, 1)))
        return *result, {agent: {"count": self.obs_rms.count} for agent in infos}


def test_a_wrappers_statistics_reach_evaluation_frozen(tmp_path):
    result = train(
        tmp_path, env_class=games.Gifts, wrappers=[Counting], accelerate=False, n_epochs=1
    )
    assert result.metrics["eval/info/count"] >= 32
    scored = trainer.evaluate(tmp_path, 3, wrappers=[Counting])
    assert scored["info"]["count"] == pytest.approx(result.metrics["eval/info/count"])
