"""Environments stepped in compiled code, inside the trainer's process."""
