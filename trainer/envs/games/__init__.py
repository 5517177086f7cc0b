"""PettingZoo environments, each made to look like one Gymnasium environment."""
