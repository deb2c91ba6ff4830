"""Our envs inside RLlib."""
