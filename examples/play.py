"""Play tic-tac-toe or Connect Four in the terminal, against a run that has learned it.

python rl_trainer.py --config_file=ppo_tictactoe.gin --output_dir=runs/tictactoe
python examples/play.py runs/tictactoe
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pettingzoo

sys.path.append(str(Path(__file__).parents[1]))  # for a checkout that is not installed
import trainer

GAMES = {"tictactoe": "classic/tictactoe-v3", "connect_four": "classic/connect_four-v3"}


def main() -> None:
    parser = argparse.ArgumentParser(description="Play against a trained run.")
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("--game", choices=GAMES, default="tictactoe")
    parser.add_argument("--second", action="store_true", help="let the policy move first")
    arguments = parser.parse_args()

    env = pettingzoo.make("aec", GAMES[arguments.game])
    person, machine = env.possible_agents[:: -1 if arguments.second else 1]
    try:
        policy = trainer.load_policy(arguments.run, agent=machine)
    except trainer.ConfigError as error:
        sys.exit(f"{error} Is --game={arguments.game} the game that it learned?")
    if policy.action_space != env.action_space(machine):
        sys.exit(f"That run has not learned {arguments.game}. Choose its game with --game.")

    env.reset()
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        if terminated or truncated:
            if agent == person:
                show(observation)
                print("You win." if reward > 0 else "You lose." if reward < 0 else "A draw.")
            env.step(None)
        elif agent == person:
            show(observation)
            env.step(ask(observation))
        else:
            env.step(policy.act(observation))


def show(observation: dict[str, Any]) -> None:
    """Print the board: X is yours, and a number is a move that you can make."""
    board = observation["observation"]
    has_a_move_for_each_cell = board[:, :, 0].size == len(observation["action_mask"])
    numbers = [str(move + 1) for move in range(len(observation["action_mask"]))]
    free = np.reshape(numbers, board.shape[:2]) if has_a_move_for_each_cell else "."
    print()
    for row in np.select([board[:, :, 0] > 0, board[:, :, 1] > 0], ["X", "O"], free):
        print(*row)
    if not has_a_move_for_each_cell:
        print(*numbers)


def ask(observation: dict[str, Any]) -> int:
    legal = [str(move + 1) for move in np.flatnonzero(observation["action_mask"])]
    while True:
        try:
            answer = input("Your move: ").strip()
        except (EOFError, KeyboardInterrupt):
            sys.exit("\nThe game was left unfinished.")
        if answer in legal:
            return int(answer) - 1
        print(f"Choose one of {', '.join(legal)}.")


if __name__ == "__main__":
    main()
