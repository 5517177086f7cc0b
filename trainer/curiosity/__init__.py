"""Reward bonuses that draw an on-policy agent to what it has not seen."""
