"""A learner on an env, from a config to a full directory."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envfactory.config.advice.stacks import stack_warnings
from envfactory.config.settings import Config
from envfactory.config.yaml_file import as_yaml
from envfactory.envs.adapters import adapter_of, plan_of
from envfactory.envs.records import attempts
from envfactory.envs.records.record import agents_of, start_record
from envfactory.envs.seeds import derived_seed
from envfactory.factory import build
from envfactory.files import write_atomically
from envfactory.lab.advice.health import Health
from envfactory.lab.learners import read_learner
from envfactory.lab.learners.evaluation import Evaluator, Score
from envfactory.lab.runs import directory as files
from envfactory.lab.runs.curve import Curve
from envfactory.pipeline import Pipeline
from envfactory.versions import installed_versions


def resolved(config: Config) -> Config:
    """The config with a seed, and its learner checked and spelt out, so that it means the same later and elsewhere."""
    restore = config.restore and os.path.abspath(os.path.expanduser(config.restore))
    return config.replace(learner=read_learner(config.learner)[1], restore=restore, seed=config.seed or 0)


class Run:
    """Making one checks the whole config, and takes no step."""

    def __init__(self, config: Config) -> None:
        self.config, self._health = resolved(config), Health()
        self.learner = read_learner(self.config.learner)[0]
        self._env = self._build()
        if self.learner._resets_each_env and config.backend != "sync" and not getattr(self._env, "resets_partly", True):
            # The config means the same on sync, and config.yaml will say that it ran there.
            self.close()
            self.config = self.config.replace(backend="sync")
            self._env = self._build()
        try:
            self.learner.setup(self._env, derived_seed(self.config.seed, "learner"))
            self.warnings = stack_warnings(plan_of(self._env), config.silence)
            # Read now, since the run may be about to replace that very file.
            self._restored = Path(self.config.restore).read_bytes() if self.config.restore else None
        except BaseException:
            self.close()
            raise

    def _build(self) -> Any:
        """It records nothing until `execute`, which knows the directory."""
        layout = self.config.agent_layout if "_target_" in self.config.learner else "dict"  # ours ask agent by agent
        return build(self.config.replace(record=False, agent_layout=layout), watcher=self._health.watch)

    @property
    def pipeline(self) -> Pipeline:
        return self._env.pipeline

    @property
    def teams(self) -> list[str]:
        """The groups and the agents that a report can rank on."""
        agents = [agent for agent in agents_of(plan_of(self._env)) if agent["name"] is not None]
        return [str(agent[key]) for key in ("group", "name") for agent in agents]

    def close(self) -> None:
        self._env.close()

    def execute(self, directory: Path, on_progress: Callable[[int], None] = lambda steps: None) -> dict[str, Any]:
        """Train, score, and fill the directory. Returns what `result.json` holds."""
        config = self.config
        about = {"env": config.env, "seed": config.seed, "versions": installed_versions()}
        about |= {"working_directory": os.getcwd(), "started": time.time_ns() // 1000}
        files.write_result(directory, {"status": files.UNFINISHED} | about)
        if self._restored is not None:
            config = config.replace(restore=str(files.keep_restored(directory, self._restored)))
        write_atomically(directory / files.CONFIG, as_yaml(config.as_mapping()).encode())
        record = Path(config.record).absolute() if isinstance(config.record, str) else directory
        try:
            start_record(record, self.config, plan_of(self._env), by_run=True)
            recorder = adapter_of(self._env)._record_to(record)
            result = {"status": files.OK} | self.train(on_progress, record) | about
            recorder.flush()
            files.write_weights(directory, self.learner.weights())
        except (Exception, SystemExit) as error:
            files.write_result(directory, files.failure(error) | about)
            raise
        finally:  # whatever went wrong, the statistics are whole
            self.pipeline.save(directory / files.PIPELINE)
        files.write_result(directory, result)
        attempts.note(record, result=result)
        return result

    def score(self) -> Score:
        """Of the learner as it is now."""
        with contextlib.closing(Evaluator(self._env)) as evaluator:
            return evaluator.score(self.learner.act)

    def train(
        self, on_progress: Callable[[int], None] = lambda steps: None, record: Path | None = None
    ) -> dict[str, Any]:
        with contextlib.closing(Evaluator(self._env, record)) as evaluator:
            curve = Curve(self.config, lambda steps: evaluator.score(self.learner.act, steps), on_progress)
            self.learner.learn(self._env, self.config.steps, curve.advance)
            measured = curve.finish()
        advice = [*self.warnings, *self._health.findings(self.config.silence)]
        return measured | {"warnings": [dataclasses.asdict(one) for one in advice]}
