"""Our envs inside Stable-Baselines3."""
