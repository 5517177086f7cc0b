"""Tiny PettingZoo games whose best play is known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

SIGN = spaces.Box(-1, 1, (1,))


class Simultaneous(ParallelEnv):
    """The plumbing of a parallel game, whose subclass says who is present, and what they get."""

    metadata = {"render_fps": 5}  # noqa: RUF012
    length = 1

    def observation_space(self, agent):
        return SIGN

    def action_space(self, agent):
        return spaces.Discrete(2)

    def present(self):
        return list(self.possible_agents)

    def observe(self, agent):
        return np.array([self.signs[agent]], np.float32)

    def info(self, agent):
        return {}

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.time = 0
        self.agents = self.present()
        return self._told(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(agent).contains(x) for agent, x in actions.items())
        rewards = self.rewards(actions)
        self.time += 1
        present = self.present()
        told = [agent for agent in self.possible_agents if agent in actions or agent in present]
        terminations = {agent: agent not in present for agent in told}
        truncations = dict.fromkeys(told, self.time >= self.length)
        self.agents = present if self.time < self.length else []
        observations, infos = self._told(told)
        return observations, rewards, terminations, truncations, infos

    def _told(self, agents):
        self.signs = {agent: self.rng.choice([-1, 1]) for agent in self.possible_agents}
        return {x: self.observe(x) for x in agents}, {x: self.info(x) for x in agents}


class Shifts(Simultaneous):
    """Workers come and go. Each earns 1 for naming the sign it sees, and worker_1 for the other.

    They work 6, 2 and 3 steps, so the best mean return is 11 / 3.
    """

    possible_agents = ("worker_0", "worker_1", "worker_2")
    shifts = (range(7), range(2), range(3, 7))
    length = 6

    def __init__(self, discrete=True):
        self._actions = spaces.Discrete(2) if discrete else SIGN

    def action_space(self, agent):
        return self._actions

    def present(self):
        return [
            x
            for x, shift in zip(self.possible_agents, self.shifts, strict=True)
            if self.time in shift
        ]

    def info(self, agent):
        return {"is_success": 1.0 + self.possible_agents.index(agent)}

    def rewards(self, actions):
        is_right = {x: (np.sum(action) > 0) == (self.signs[x] > 0) for x, action in actions.items()}
        return {agent: float(right != (agent == "worker_1")) for agent, right in is_right.items()}

    def render(self):
        return np.full((8, 8, 3), 40 * self.time, np.uint8)


class Messengers(Simultaneous):
    """The speaker sees a sign and has three words, of which `info` forbids the first.

    The listener hears the word a step later, and both earn 1 if it then steers the sign's way.
    """

    possible_agents = ("speaker", "listener")
    length = 2

    def observation_space(self, agent):
        return SIGN if agent == "speaker" else spaces.Dict({"word": spaces.Discrete(3)})

    def action_space(self, agent):
        return spaces.Discrete(3, start=5) if agent == "speaker" else SIGN

    def observe(self, agent):
        if self.time == 0:
            self.goal, self.word = self.signs["speaker"], 0
        return np.array([self.goal], np.float32) if agent == "speaker" else {"word": self.word}

    def info(self, agent):
        return {"action_mask": np.array([0, 1, 1], np.int8)} if agent == "speaker" else {}

    def rewards(self, actions):
        assert actions["speaker"] != 5
        self.word = int(actions["speaker"]) - 5
        is_right = self.time == 1 and actions["listener"][0] * self.goal > 0
        return dict.fromkeys(actions, float(is_right))


class Gifts(Simultaneous):
    """Giving costs an agent 1, and brings the other 3. Alone each keeps; a team gives, for 2."""

    possible_agents = ("friend_0", "friend_1")

    def rewards(self, actions):
        return {x: 3.0 * sum(actions.values()) - 4.0 * action for x, action in actions.items()}


class Lookout(Simultaneous):
    """Each agent's reward is the sign that the other sees, so only a central critic can tell it."""

    possible_agents = ("scout_0", "scout_1")

    def present(self):
        return [] if self.time else super().present()

    def rewards(self, actions):
        return {x: float(sum(self.signs.values()) - self.signs[x]) for x in actions}


class HiddenLookout(Lookout):
    """The same with nothing to see, and a `state()` that holds the signs."""

    def observe(self, agent):
        return np.zeros(1, np.float32)

    def state(self):
        return np.array(list(self.signs.values()), np.float32)


class Nim(AECEnv):
    """Take one stone or two, and whoever takes the last one loses.

    So the winner's reward comes on the other player's turn. Whoever leaves 1 or 4 stones wins.
    """

    possible_agents = ("player_0", "player_1")
    metadata = {}  # noqa: RUF012

    def __init__(self, piles=(2, 3, 5, 6)):
        self._piles = piles

    def observation_space(self, agent):
        return spaces.Dict({"stones": spaces.Discrete(7), "action_mask": spaces.MultiBinary(2)})

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        mask = np.array([self.stones >= 1, self.stones >= 2], np.int8)
        return {"stones": self.stones, "action_mask": mask * (agent == self.agent_selection)}

    def reset(self, seed=None, options=None):
        self.stones = int(np.random.default_rng(seed).choice(self._piles))
        self.agents = list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {"is_success": 0} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < self.stones
        self.stones -= int(action) + 1
        (self.agent_selection,) = set(self.agents) - {mover}
        if not self.stones:
            self.rewards = {mover: -1, self.agent_selection: 1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        return None


def perfect_nim(observation):
    return int(observation["stones"] % 3 == 0)
