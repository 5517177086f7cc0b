"""Each component beside its counterparts in TorchRL, Stable-Baselines3 and Gymnasium."""
