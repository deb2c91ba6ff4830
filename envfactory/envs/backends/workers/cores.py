"""How many processes `async` starts."""

from envfactory import limits
from envfactory.config.settings import Config


def usable_cores() -> int:
    """What CPU affinity and a container's quota leave of the machine."""
    import joblib  # slow to import, and needed only here

    return joblib.cpu_count()


def process_count(config: Config) -> int:
    count = config.num_envs or 1
    if config.workers == "auto":
        return min(count, usable_cores(), limits.ASYNC_WORKERS)
    return min(count, config.workers or count)


def crowding(config: Config) -> str | None:
    """The reason for the warning `too_many_workers`, if there is one."""
    if config.backend != "async" or "too_many_workers" in config.silence:
        return None
    processes = process_count(config)
    if processes <= 2 or processes <= 2 * (cores := usable_cores()):
        return None
    return (
        f"backend=async starts {processes} processes on {cores} usable core{'s' * (cores > 1)}, "
        "and they lose time in taking turns. One process for each core gives the same results."
    )
