"""`envfactory export`."""

import argparse
import tempfile
from collections.abc import Hashable
from pathlib import Path

from envfactory.cli.output import Output
from envfactory.errors import ConfigError, suggest
from envfactory.lab.runs import directory as files
from envfactory.pipeline import Pipeline
from envfactory.pipeline.plan import Plan


def execute(options: argparse.Namespace) -> Output:
    source, policy, notes = Path(options.source).expanduser(), options.policy, []
    pipeline = Pipeline.load(source / files.PIPELINE if source.is_dir() else source, trust=options.trust)
    agent = _agent_named(pipeline._plan, options.agent)
    if agent is not None:
        pipeline = pipeline[agent]
    with tempfile.TemporaryDirectory() as scratch:
        if source.is_dir() and not policy:
            try:
                policy = _run_policy(source.absolute(), agent, Path(scratch, "policy.onnx"))
            except ConfigError as error:
                notes.append(f"There is no controller.onnx: {error}")
        written = pipeline.export(options.folder, policy, float32=options.float32)
    if wrappers := [spec.path for spec in pipeline._plan.wrappers_left_to_caller]:
        notes.append(f"The graphs take what comes out of {', '.join(wrappers)}, so the caller must do the same.")
    return Output({"files": list(map(str, written)), "notes": notes}, [f"wrote {path}" for path in written] + notes)


def _agent_named(plan: Plan, name: str | None) -> Hashable:
    agents = {str(agent): agent for group in plan.all_groups for agent in group.agents if agent is not None}
    if name is not None and name not in agents:
        raise ConfigError(f"--agent is {name}, which is not an agent. {suggest(name, agents)}")
    return agents.get(name or "")


def _run_policy(directory: Path, agent: Hashable, path: Path) -> Path:
    from envfactory.lab.runs.finished import open_run  # loads Hydra, which a pipeline file has no use for

    with open_run(directory) as run:
        run.learner.export_onnx(path, agent)
    return path
