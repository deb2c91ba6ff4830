"""A pipeline's statistics as the state of a connector, which RLlib merges, broadcasts and checkpoints."""

from functools import cached_property
from typing import Any

from ray.rllib.connectors.connector_v2 import ConnectorV2

from envfactory.config.load import read_config
from envfactory.factory import checked_plan
from envfactory.pipeline import Pipeline


class PipelineStatistics(ConnectorV2):
    """It changes no data, since the stages have already run in the env. Checkpoints name this class."""

    def __init__(self, input_observation_space: Any = None, input_action_space: Any = None, *, config: dict) -> None:
        super().__init__(input_observation_space, input_action_space)
        self._config = config
        self.is_worker = False  # a worker reports only what it has seen itself

    @cached_property
    def pipeline(self) -> Pipeline:
        """An env runner sets this to its own."""
        return Pipeline(checked_plan(read_config(self._config)))

    def __call__(self, *, batch: dict, **_: Any) -> dict:
        return batch

    def get_state(self, components: Any = None, **_: Any) -> dict[str, Any]:
        return self.pipeline.delta() if self.is_worker else self.pipeline.merge()

    def set_state(self, state: dict[str, Any]) -> None:
        self.pipeline.merge(state)

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return self.pipeline.merge(*states)


def update_evaluation(*, algorithm: Any, **_: Any) -> None:
    """RLlib merges only after it evaluates, and sends no connector's state to a local evaluation runner."""
    training, evaluation = algorithm.env_runner_group, algorithm.eval_env_runner_group
    if evaluation is None:
        return
    hub = algorithm.env_runner.statistics if algorithm.env_runner else algorithm.env_to_module_connector.connectors[0]
    # Runners that are sampling meanwhile would keep the evaluation waiting.
    waits = algorithm.config.evaluation_parallel_to_training
    deltas = [] if waits else training.foreach_env_runner(_delta, local_env_runner=False)
    merged = hub.merge_states(deltas)
    evaluation.foreach_env_runner(lambda runner: runner.statistics.set_state(merged))


def _delta(runner: Any) -> dict[str, Any]:
    return runner.statistics.get_state()
