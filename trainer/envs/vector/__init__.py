"""The vector backends, all behind `base.VecEnv`."""
