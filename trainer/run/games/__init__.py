"""Runs with several agents: their teams, who acts for each, self-play and evaluation."""
