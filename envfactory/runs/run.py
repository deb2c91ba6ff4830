"""Training and scoring."""

import dataclasses
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from envfactory.advice.doubts import doubts
from envfactory.advice.health import Health
from envfactory.config import Config
from envfactory.config.yaml_file import as_yaml
from envfactory.envs.attachment import attachment_of, derived_seed
from envfactory.errors import DataError
from envfactory.factory import build
from envfactory.files import write_atomically
from envfactory.learners import read_learner
from envfactory.learners.evaluation import Evaluator
from envfactory.runs import directory as files
from envfactory.versions import installed_versions

POLICY_METADATA = {"format": "envfactory.policy", "version": "1"}


def resolved(config: Config) -> Config:
    """The config with its learner checked and spelt out, so that it means the same later and elsewhere."""
    restore = config.restore and os.path.abspath(os.path.expanduser(config.restore))
    return config.replace(learner=read_learner(config.learner)[1], restore=restore)


class Run:
    """Making one checks the whole config, and takes no step."""

    def __init__(self, config: Config) -> None:
        self.config, self._health = resolved(config), Health()
        self._learner = read_learner(self.config.learner)[0]
        self._env = build(self.config, watcher=self._health.watch)
        try:
            self._learner.setup(self._env, derived_seed(config.seed, "learner"))
            self.doubts = doubts(attachment_of(self._env).plan, config.silence)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._env.close()

    def execute(self, directory: Path, on_progress: Callable[[int], None] = lambda steps: None) -> dict[str, Any]:
        """Train, score, and fill the directory. Returns what `result.json` holds."""
        about = {"env": self.config.env, "seed": self.config.seed, "versions": installed_versions()}
        files.write_result(directory, {"status": files.UNFINISHED} | about)
        write_atomically(directory / files.CONFIG, as_yaml(self.config.as_mapping()).encode())
        try:
            result = {"status": files.OK} | self.train(on_progress) | about
        except Exception as error:
            files.write_result(directory, files.failure(error) | about)
            raise
        finally:  # whatever went wrong, the statistics are whole
            self._env.pipeline.save(directory / files.PIPELINE)
        if weights := {name: np.ascontiguousarray(array) for name, array in self._learner.weights().items()}:
            write_atomically(directory / files.POLICY, safetensors.numpy.save(weights, POLICY_METADATA))
        files.write_result(directory, result)
        return result

    def train(self, on_progress: Callable[[int], None] = lambda steps: None) -> dict[str, Any]:
        steps, times = self.config.steps, self.config.evaluation.times
        evaluator, curve = Evaluator(self._env), []
        taken, due, scoring = 0, steps / times, 0.0

        def score() -> Any:
            nonlocal scoring
            started, found = time.perf_counter(), evaluator.score(self._learner.act)
            if not math.isfinite(found.mean):
                raise DataError(f"the mean return after {taken:,} steps is {found.mean}. Mend the env's reward.")
            curve.append({"steps": taken, "mean_return": found.mean})
            scoring += time.perf_counter() - started
            return found

        def progress(total: int) -> None:
            nonlocal taken, due
            taken = int(total)
            on_progress(taken)
            if due <= taken < steps:
                score()
                due = (taken * times // steps + 1) * steps / times

        try:
            started = time.perf_counter()
            self._learner.learn(self._env, steps, progress)
            seconds = time.perf_counter() - started - scoring
            final = score()
        finally:
            evaluator.close()
        advice = [*self.doubts, *self._health.findings(self.config.silence)]
        return {
            "steps": taken,
            "episodes": len(final.returns),
            "mean_return": final.mean,
            "returns": final.returns,
            "returns_by_group": final.by_group,
            "cut_off": final.cut_off,
            "curve": curve,
            "seconds": seconds,
            "steps_per_second": taken / seconds,
            "warnings": [dataclasses.asdict(one) for one in advice],
        }
