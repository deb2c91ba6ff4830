"""Sizes past which input is refused. All are far above real use."""

from envfactory.errors import ConfigError

FILE_BYTES = 256 * 1024
YAML_NODES = 20_000  # with aliases and interpolations expanded
NESTING = 32
NUM_ENVS = 65_536
ASYNC_WORKERS = 512
SWEEP_JOBS = 10_000
OBSERVATION_VALUES = 2**25  # in one row, after any stage
STACK_BYTES = 8 * 2**30  # outputs and histories of all stages, over all rows


def check_observation_size(values: int, fix: str) -> None:
    """Call this before allocating anything of that size."""
    if values > OBSERVATION_VALUES:
        raise ConfigError(
            f"one observation would need {values:,} values, past the limit of {OBSERVATION_VALUES:,}. {fix}"
        )
