"""Seeds that are drawn from the config's."""

import numpy as np


def env_seeds(seed: int | None, count: int) -> list[int]:
    """Unlike `seed + i`, these share nothing with those of a neighbouring seed."""
    return np.random.SeedSequence(seed).generate_state(count).tolist()


def derived_seed(seed: int | None, purpose: str) -> int | None:
    """A seed of its own for each use of the config's."""
    return None if seed is None else int(np.random.SeedSequence(seed, spawn_key=purpose.encode()).generate_state(1)[0])
