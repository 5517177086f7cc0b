"""Policies, critics, encoders, action distributions and the flat optimiser."""
