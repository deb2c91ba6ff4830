"""Exported graphs as a robot uses them. test_contract_libraries.py has every stage's."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium import spaces
from onnx import TensorProto, helper
from onnx_graph import Graph, kinds_inside
from stage_examples import STAGES
from test_contract_libraries import live, pipelines
from tools import ROOT, lacking, python

import envfactory
from envfactory import ConfigError, Pipeline
from envfactory.pipeline.export.rewrite import portable

VECTOR, FORCE = spaces.Box(-9, 9, (2,)), spaces.Box(0, 4, (2,))
EXAMPLES = ROOT / "experiments/examples"
BRIEFLY = ["steps=300", "evaluation={episodes:1,times:1,max_steps:9}"]


def write_policy(inputs, outputs, rows="n", kind=TensorProto.FLOAT):
    """It gives the tanh of the sum of its inputs, flattened."""
    nodes = [helper.make_node("Sum", list(inputs), ["sum"]), helper.make_node("Flatten", ["sum"], ["flat"])]
    nodes += [helper.make_node("Tanh", ["flat"], [name]) for name in outputs]
    ports = [[helper.make_tensor_value_info(k, kind, [rows, *v]) for k, v in x.items()] for x in (inputs, outputs)]
    opsets = [helper.make_opsetid("", 15)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "policy", *ports), opset_imports=opsets, ir_version=8), "p.onnx"
    )
    return "p.onnx"


@pytest.mark.parametrize("rows", ["n", 1])
def test_a_controller_keeps_its_own_last_action(rows):
    stacks = {
        "connectors": {"previous": {}, "take": {"indices": [0, 2]}},
        "actions": {"unsquash": {}, "smooth": {"rate": 0.5}},
    }
    pipeline = Pipeline.from_config(stacks, VECTOR, FORCE)
    pipeline.export("out", write_policy({"obs": [2]}, {"value": [2], "actions": [2]}, rows))
    graph = Graph("out/controller.onnx")
    assert graph.inputs["observation"].shape == [1 if rows == 1 else "rows", 2]
    for step, raw in enumerate(np.random.default_rng(0).normal(size=(7, 2))):
        seen = pipeline.step(raw)[0] if step % 4 else pipeline.reset(raw)
        [action] = graph(observation=raw[None], first=np.array([step % 4 == 0]), last_reward=np.zeros(1))
        np.testing.assert_allclose(action[0], pipeline.action(np.tanh(seen)), atol=1e-6)


def test_nests_are_matched_by_name_and_unused_inputs_are_left_out():
    space = spaces.Dict(arm=spaces.Tuple([VECTOR, FORCE]), mission=spaces.Text(4))
    pipeline = Pipeline.from_config({}, space, spaces.Dict(left=VECTOR, right=VECTOR))
    pipeline.export("out", write_policy({"observation.arm.1": [2], "arm.0": [2]}, {"left": [2], "action.right": [2]}))
    assert list(Graph("out/observation.onnx").inputs) == ["observation.arm.0", "observation.arm.1"]
    assert Graph("out/controller.onnx").outputs[:2] == ["action.left", "action.right"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "actions", "message"),
    [
        ({"x": [3]}, {"y": [3]}, FORCE, r"input is x \(float32\[free, 3\]\), but each row shows float32\[2\]"),
        ({"x": [2]}, {"y": [2]}, spaces.Box(0, 1, (3,)), r"output is y .* acts in float32\[3\]"),
        ({"x": [2]}, {"y": [2]}, spaces.Discrete(2), "argmax"),
        ({"x": [2], "hidden": [2]}, {"y": [2]}, FORCE, r"hidden .* gives only observation\. If it is recurrent"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(inputs, outputs, actions, message):
    with pytest.raises(ConfigError, match=f"the policy p.onnx: .*{message}"):
        Pipeline.from_config({}, VECTOR, actions).export("out", write_policy(inputs, outputs))
    assert not Path("out").exists()


def test_floats_are_not_cut_to_fit_a_policy_for_pixels():
    write_policy({"x": [2]}, {"y": [2]}, kind=TensorProto.UINT8)
    with pytest.raises(ConfigError, match=r"uint8.* would cut the fractions off float32"):
        Pipeline.from_config({}, VECTOR, FORCE).export("out", "p.onnx")


def test_a_controller_of_an_earlier_export_is_pointed_out():
    pipeline = Pipeline.from_config({}, VECTOR, FORCE)
    pipeline.export("out", write_policy({"x": [2]}, {"y": [2]}))
    with pytest.warns(UserWarning, match=r"controller\.onnx is left from an earlier export"):
        pipeline.export("out")


def test_keys_that_a_graph_could_not_tell_apart_are_refused():
    space = spaces.Dict({"arm.angle": VECTOR, "arm": spaces.Dict(angle=VECTOR)})
    with pytest.raises(ConfigError, match=r"both be called observation\.arm\.angle"):
        Pipeline.from_config({}, space, FORCE).export("out")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_float16_is_exported_without_a_warning():
    Pipeline.from_config({}, spaces.Box(-1, 1, (2,), np.float16), FORCE).export("out")
    assert Graph("out/observation.onnx").inputs["observation"].type == "tensor(float16)"


def test_a_policy_file_that_is_no_model_is_refused():
    Path("p.onnx").write_text("weights")
    for name in ("p.onnx", "missing.onnx"):
        with pytest.raises(ConfigError, match=f"{name}: it can't be read"):
            Pipeline.from_config({}, VECTOR, FORCE).export("out", name)


class Sorts(envfactory.Stage):
    def forward(self, values, state, statistics, rows):
        return np.sort(values), state


class CountsInSecret(envfactory.Stage):
    def forward(self, values, state, statistics, rows):
        self.calls = getattr(self, "calls", 0) + 1
        return values + self.calls, state


@pytest.mark.parametrize(
    ("stacks", "message"),
    [
        ({"filters": {"mean_std": {}}}, r"filters\.mean_std has none yet"),
        ({"actions": {"mine": {"_target_": f"{__name__}.Sorts"}}}, r"can't be exported.*actions\.mine"),
        (
            {"filters": {"symlog": {}, "mine": {"_target_": f"{__name__}.CountsInSecret"}}},
            r"cause is in filters\.mine\.",
        ),
    ],
)
def test_a_stage_that_cannot_be_exported_is_named(stacks, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline.from_config(stacks, VECTOR, FORCE).export("out")
    assert not Path("out").exists()


def test_an_export_evaluates_and_says_what_is_left_to_the_caller(cli):
    env = envfactory.make(
        "env=Pendulum-v1", "wrappers=skip", "connectors.noise.std=1", "rewards.mine._target_=custom.Negate"
    )
    env.pipeline.save("saved")
    assert "--trust" in cli("export", "saved", "out").err
    assert "wrappers.frame_skip" in cli("export", "saved", "out", "--trust").out
    graph = Graph("out/observation.onnx")
    assert graph(observation=np.float32([[1, 0, 2]]))[0].tolist() == [[1, 0, 2]]
    facts = graph.session.get_modelmeta().custom_metadata_map
    assert (facts["format"], facts["version"], json.loads(facts["stacks"])) == ("envfactory.onnx", "2", {})
    assert list(json.loads(facts["wrappers"])) == ["frame_skip"]
    assert json.loads(facts["spaces"])["action"] == "float32[1] in [-2, 2]"


def test_each_agent_and_the_state(cli):
    env = envfactory.make("env=tapes:ParallelTapes", "connectors.agent_id={}", "state_filters=mean_std")
    env.reset(seed=0)
    env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    env.pipeline.save("saved")
    assert "--agent red_0" in cli("export", "saved", "out").err
    assert "Did you mean red_1" in cli("export", "saved", "out", "--agent", "red1").err
    assert cli("export", "saved", "out", "--agent", "red_1", "--json").json["files"][-1] == "out/state_filters.onnx"
    assert Graph("out/observation.onnx", 2)(observation=np.ones((2, 3)))[0].tolist() == [[1, 1, 1, 0, 1, 0]] * 2
    [state] = Graph("out/state_filters.onnx")(observation=env.unwrapped.state()[None])
    np.testing.assert_allclose(state[0], env.state(), atol=1e-6)


@pytest.mark.parametrize(
    "config", [["env=Pendulum-v1", "filters=mean_std"], ["board_game", "env=classic/tictactoe-v3"]]
)
def test_a_run_is_exported_with_its_policy(cli, config):
    from envfactory.lab.runs.finished import open_run

    directory = cli("run", *config, "learner=ars", "learner.directions=1", *BRIEFLY, "--json").json["directory"]
    assert cli("export", directory, "out").status == 0
    with open_run(Path(directory)) as run:
        space, agent = run.pipeline.raw_observation_space, (*run.pipeline._plan.blueprint.agents, None)[0]
        space.seed(0)
        raw = space.sample()
        seen = envfactory.spaces.batch([run.pipeline.reset(raw)])
        mask = seen["action_mask"] if agent else None
        expected = run.pipeline.action(run.learner.act(envfactory.Turn(agent, seen, np.ones(1, bool), mask))[0])
    [action] = Graph("out/controller.onnx")(observation=envfactory.spaces.batch([raw]), first=[True])
    np.testing.assert_allclose(action[0], expected, atol=1e-6)


def test_a_run_with_no_policy_to_export_says_so(cli):
    for config, reason in ((["env=CartPole-v1"], "--policy"), (["env=Taxi-v4", "learner=ars"], "action_mask")):
        done = cli("export", cli("run", *config, *BRIEFLY, "--json").json["directory"], "out", "--json").json
        assert done["files"] == ["out/observation.onnx", "out/action.onnx"] and reason in done["notes"][0]


@pytest.mark.trial
def test_a_run_of_sb3_is_exported_with_its_policy(cli):
    directory = cli("run", "env=CartPole-v1", "filters=mean_std", "learner=ppo", *BRIEFLY, "--json").json["directory"]
    assert cli("export", directory, "out", "--json").json["files"][-1] == "out/controller.onnx"


def test_the_atari_graph_gives_the_frames_of_pong():
    env = envfactory.make("atari", "num_envs=null", "raw_info=true")
    graph = Graph(env.pipeline.export("out")[0])
    seen, info = env.reset()
    for step in range(30):
        [frames] = graph(observation=info["raw_obs"][None], first=np.array([step == 0]))
        np.testing.assert_array_equal(frames[0], seen, strict=True)
        seen, *_, info = env.step(2)


@pytest.mark.trial
def test_exporting_needs_no_torch():
    code = "import sys, envfactory; envfactory.make('env=CartPole-v1').pipeline.export('out')"
    assert python(code + "; print('torch' in sys.modules)") == "False\n"


@pytest.fixture(scope="module")
def on_robot():
    """Runs Python in a virtualenv that has only Gymnasium and the oldest onnxruntime that the manual allows."""
    [version] = re.findall(r"need onnxruntime ([\d.]+) or later", (ROOT / "docs/deployment.md").read_text())
    folder = ROOT / ".venv/robot"
    if not any(folder.glob(f"lib/*/site-packages/onnxruntime-{version}.dist-info")):
        lacking(f"onnxruntime {version}, which `make trials` installs in .venv/robot on Python 3.11")

    def run(*arguments):
        done = subprocess.run([folder / "bin/python", "-I", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.trial
def test_the_demos_controller_balances_with_only_gymnasium_and_onnxruntime(cli, on_robot):
    assert cli("export", cli("run", "cartpole_no_velocity", "--json").json["directory"], "robot").status == 0
    assert float(on_robot(EXAMPLES / "onnx_loop.py", "robot/controller.onnx").split()[-1]) >= 475


@pytest.mark.trial
def test_a_controller_cloned_from_demonstrations_swings_the_pendulum_up(on_robot, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(str(EXAMPLES / "cloned_pendulum.py"))
    printed = on_robot(EXAMPLES / "onnx_loop.py", "robot/controller.onnx", "Pendulum-v1")
    least, mean = map(float, re.findall(r"-\d+\.\d", printed))
    assert least > -500 and mean > -200  # one that is never caught at the top gets below -700


REPLAY = """
import pathlib, numpy as np, onnxruntime
for path in pathlib.Path().glob("*/*.onnx"):
    session, saved = onnxruntime.InferenceSession(str(path)), np.load(path.with_suffix(".npz"))
    found = session.run(None, {one.name: saved[one.name] for one in session.get_inputs()})
    assert np.array_equal(valid := found[-1], saved["valid"]), path
    for one, values in zip(session.get_outputs(), found):
        assert np.allclose(values[valid], saved[one.name][valid], 1e-5, 1e-5), path
    print(path)
"""


@pytest.mark.trial
def test_every_stage_holds_no_bytes_and_runs_in_the_oldest_onnxruntime_also_as_float32(on_robot):
    paths, random = [], np.random.default_rng(0)
    for family, name in (stage for stage in STAGES if stage[0] != "reward"):
        examples = pipelines(family, name, compile=False)
        for pipeline in examples[:: max(len(examples) - 1, 1)]:  # the first and the last
            live(pipeline)
            paths.append(pipeline.export(f"{name}{len(paths)}")[family == "action"])
            paths.append(paths[-1].with_name("float32.onnx"))
            onnx.save(portable(onnx.load(paths[-2]), float32=True), paths[-1])
            paths[-1].with_name("observation.onnx" if family == "action" else "action.onnx").unlink()
    for path in paths:
        assert not kinds_inside(path) & {TensorProto.UINT8, TensorProto.DOUBLE * (path.stem == "float32")}
        assert onnx.load(path).opset_import[0].version <= 18
        graph = Graph(path)
        feed = {
            key: random.integers(2, size=(4, *one.shape[1:])).astype(graph.dtype(key))
            for key, one in graph.inputs.items()
        }
        for array in feed.values():
            array[0] = np.nan if array.dtype.kind == "f" else 0
        np.savez(
            path.with_suffix(".npz"), **feed, **dict(zip(graph.outputs, graph.session.run(None, feed), strict=True))
        )
    assert len(on_robot("-c", REPLAY).split()) == len(paths)


@pytest.mark.trial
def test_the_examples_for_jax_and_torch():
    run = "import runpy, sys; runpy.run_path(sys.argv.pop())"
    assert float(python(run, ROOT / "experiments/examples/jax_ppo.py").split()[-1]) >= 475
    assert python(run, ROOT / "experiments/examples/torch_module.py").endswith("True\n")
