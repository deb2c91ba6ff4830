"""What a robot may rely on: `valid`, the held action, a policy's memory, and graphs that ask little of a runtime."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from gymnasium import spaces
from onnx import TensorProto
from onnx_graph import Graph, kinds_inside

import envfactory
from envfactory import ConfigError, Pipeline

LINE, FORCE = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(1, 9, (1,))
SAME = "(float[n,1] obs) => (float[n,1] actions) {actions = Identity(obs)}"
SUMS = """(float[n,1] obs, float[1,n,1] h_in) => (float[1,n,1] h_out, float[n,1] y)
    {h_out = Add(h_in, obs)  y = Squeeze<axes=[0]>(h_out)}"""
NAN, INF = np.nan, np.inf


def controller(policy, stacks, space=LINE, actions=LINE, rows=1, opset=11, metadata="", **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]{metadata}> policy {policy}')
    onnx.save(model, "policy.onnx")
    pipeline = stacks if isinstance(stacks, Pipeline) else Pipeline.from_config(stacks, space, actions)
    pipeline.export("out", "policy.onnx", **options)
    return Graph("out/controller.onnx", rows)


def play(graph, values, firsts=(0,)):
    """One row's actions, and the steps that were not valid."""
    actions, invalid = [], []
    for time, value in enumerate(values):
        actions.append(graph(observation=[[value]], first=[time in firsts], last_reward=[0])[0].item())
        invalid += [time] * (not graph.valid[0])
    return actions, invalid


def test_a_bad_step_is_as_though_it_had_not_been_in_each_row_alone():
    stacks = {
        "connectors": {"clip": {"low": -3, "high": 3}, "previous": {}, "frame_stack": {"size": 2, "axis": 0}},
        "actions": {"smooth": {"rate": 0.5}, "delay": {"steps": 1}, "clip": {}},
    }
    policy = """(float[n,6] obs, float[1,n,1] h_in) => (float[n,1] y, float[1,n,1] h_out)
        {mean = ReduceMean<axes=[1]>(obs)  h_out = Add(h_in, mean)  y = Squeeze<axes=[0]>(h_out)}"""
    graph, random = controller(policy, stacks, actions=FORCE, rows=3), np.random.default_rng(0)
    robots = [{"pipeline": Pipeline.from_config(stacks, LINE, FORCE)} for _ in range(3)]
    for time in range(60):
        values = random.choice([NAN, INF, -INF, 0], 3, p=[0.1, 0.1, 0.1, 0.7]) + random.normal(1, size=3)
        first, rewards, before = (random.random(3) < 0.2) | (time == 0), random.normal(size=3), graph.state
        [actions] = graph(observation=values[:, None], first=first, last_reward=rewards)
        assert graph.valid.tolist() == np.isfinite(values).tolist() and graph.outputs[-1] == "valid"
        for row, robot in enumerate(robots):
            if first[row]:
                robot |= {"memory": None, "sent": [1]}
            if graph.valid[row]:
                pipeline, raw, starts = robot["pipeline"], values[row : row + 1], robot["memory"] is None
                seen = pipeline.reset(raw) if starts else pipeline.step(raw, rewards[row])[0]
                robot["memory"] = (robot["memory"] or 0) + seen.mean()
                robot["sent"] = pipeline.action([robot["memory"]])
            elif not first[row]:
                assert all((graph.state[name][row] == before[name][row]).all() for name in before)
            np.testing.assert_allclose(actions[row], robot["sent"], rtol=1e-4)


@pytest.mark.parametrize(("operator", "bad"), [("Sqrt", -1), ("Reciprocal", 0)])
def test_a_nan_or_an_infinity_from_the_policy_is_held_even_before_a_clip(operator, bad):
    graph = controller(SAME.replace("Identity", operator), {"actions": {"clip": {}}}, actions=spaces.Box(-2, 2, (1,)))
    assert play(graph, [bad, 1, bad]) == ([0, 1, 1], [0, 2])


def test_a_memory_that_is_not_finite_is_not_kept():
    policy = """(float[n,1] obs, float[n,1] h_in) => (float[n,1] y, float[n,1] h_out)
        {y = Add(obs, h_in)  h_out = Sqrt(obs)}"""
    assert play(controller(policy, {}), [4, -1, 9]) == ([4, 4, 11], [1])


def test_a_discrete_action_is_held_and_starts_as_one_that_the_env_has():
    policy = "(float[n,1] obs) => (int64[n,1] y) {low = Constant<value=float{4}>() high = Constant<value=float{5}>()"
    policy += " held = Clip(obs, low, high) y = Cast<to=7>(held)}"
    graph = controller(policy, {}, actions=spaces.Discrete(3, start=3))
    assert play(graph, [NAN, 5, INF, NAN], firsts=(0, 3)) == ([3, 5, 5, 3], [0, 2, 3])


def test_what_a_state_holds_is_ignored_at_first_and_checked_after():
    graph = controller(SUMS, {"actions": {"smooth": {"rate": 0.5}}}, actions=FORCE)

    def spoil():
        graph.state = {
            name: np.full_like(one, NAN if one.dtype.kind == "f" else 1) for name, one in graph.state.items()
        }

    spoil()
    assert play(graph, [NAN, 2, 2]) == ([1, 2, 3], [0])
    spoil()
    assert play(graph, [2, 2], firsts=[1]) == ([1, 2], [0])


class Least(envfactory.Stage):
    def initial_state(self):
        return {"least": np.float32([INF])}

    def forward(self, values, state, statistics, rows):
        least = rows.xp.minimum(values, state["least"])
        return least, {"least": rows.xp.where(values < 0, least, state["least"])}


def test_a_state_that_starts_as_infinity_is_no_fault():
    graph = controller(SAME, {"connectors": {"mine": {"_target_": f"{__name__}.Least"}}})
    assert play(graph, [1, 2, -1, 3]) == ([1, 2, -1, -1], [])


def test_the_other_graphs_say_valid_too():
    stacks = {"connectors": {"previous": {}, "clip": {"low": -1, "high": 1}}, "actions": {"clip": {}}}
    observing, acting = (Graph(path, 4) for path in Pipeline.from_config(stacks, LINE, FORCE).export("out"))
    for first, valid in ((True, [0, 1, 1, 1]), (False, [0, 0, 0, 1])):
        bad = np.where(np.eye(3, 4), INF, 0)
        observing(observation=bad[0, :, None], last_action=bad[1, :, None], last_reward=bad[2], first=[first] * 4)
        assert observing.valid.tolist() == valid
    assert acting(policy_action=[[NAN], [2], [3], [4]], first=[True] * 4)[0].ravel().tolist() == [1, 2, 3, 4]
    assert acting(policy_action=[[5], [INF], [NAN], [6]], first=[0, 0, 1, 0])[0].ravel().tolist() == [5, 2, 1, 6]
    assert acting.valid.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("later", "resting"),
    [({}, [1, -3]), ({"take": {"indices": [1, 0]}, "smooth": {"rate": 0.5}, "scale": {"factor": -2}}, [6, -2])],
)
def test_the_zeros_are_held_within_the_bounds_that_a_clip_gives(later, resting):
    stacks = {"actions": {"unsquash": {}, "clip": {"low": [1, -4], "high": [2, -3]}} | later}
    graph = Graph(Pipeline.from_config(stacks, LINE, spaces.Box(-INF, INF, (2,))).export("out")[1])
    assert graph(policy_action=[[NAN, 0]], first=[True])[0].tolist() == [resting]


def test_a_chunk_holds_its_last_action_and_is_not_played_again():
    graph = Graph(envfactory.make("env=Pendulum-v1", "wrappers.chunk.size=2").pipeline.export("out")[1])
    assert graph(policy_action=[[[1], [2]]], first=[True])[0].ravel().tolist() == [1, 2]
    assert graph(policy_action=[[[0], [NAN]]], first=[False])[0].ravel().tolist() == [2, 2]


@pytest.mark.parametrize("name", ["actor", "obs"])
def test_nothing_of_the_critic_is_asked_for_or_kept(name):
    stacks = {"connectors": {"frame_stack": {"size": 2, "axis": 0}}, "filters": {"mean_std": {}}}
    pipeline = Pipeline.from_config(stacks, spaces.Dict(actor=LINE, critic=LINE), spaces.Box(-9, 9, (2,)))
    pipeline.fit([{"observations": {"actor": np.float32([[0], [0], [3]]), "critic": np.float32([[1], [5], [9]])}}])
    policy = f"""(float[n,2] critic, float[n,2] {name}) => (float[n,2] value, float[n,2] actions)
        {{value = Neg(critic)  actions = Neg({name})}}"""
    graph = controller(policy, pipeline)
    assert not [port for port in (*graph.inputs, *graph.outputs) if "critic" in port]
    np.testing.assert_allclose(graph(observation={"actor": [[0]]}, first=[True])[0], [[0, 0.5**0.5]], 1e-6)


def test_a_lone_input_is_not_guessed_among_other_entries():
    with pytest.raises(ConfigError, match=r"takes obs .* observation.*left.*Name its inputs"):
        controller(SAME, {}, spaces.Dict(left=LINE, right=LINE))


def test_a_memory_of_free_size_is_refused():
    with pytest.raises(ConfigError, match=r"memory is h_in .* fixed sizes"):
        controller(SUMS.replace("[1,n,1]", "[m,n,1]"), {})


def test_the_policys_metadata_is_kept_beside_ours():
    graph = controller(SAME, {}, metadata=', doc_string: "walks", metadata_props: ["joints": "knee", "version": "7"]')
    about = graph.session.get_modelmeta()
    assert {"joints": "knee", "policy.version": "7", "version": "2"}.items() <= about.custom_metadata_map.items()
    assert about.description == "walks"


@pytest.mark.trial
def test_the_opset_is_the_lowest_that_has_the_operators():
    noisy = {"connectors": {"noise": {"std": 1, "when": "always"}}}
    for operator, stacks, versions in (("Neg", {}, (14, 7)), ("Mish", {}, (18, 8)), ("Neg", noisy, (18, 8))):
        controller(SAME.replace("Identity", operator), stacks, opset=18)
        model = onnx.load("out/controller.onnx")
        assert ([one.version for one in model.opset_import], model.ir_version) == ([versions[0]], versions[1])


def test_float32_alone_takes_in_the_env_and_the_policy(cli):
    wide = spaces.Box(-9, 9, (1,), np.float64)
    pipeline = Pipeline.from_config({"connectors": {"symlog": {}}, "actions": {"unsquash": {}}}, wide, wide)
    controller(SAME.replace("float", "double"), pipeline)
    assert TensorProto.DOUBLE in kinds_inside("out/controller.onnx")
    pipeline.save("saved")
    assert cli("export", "saved", "narrow", "--policy", "policy.onnx", "--float32").status == 0
    assert all(TensorProto.DOUBLE not in kinds_inside(path) for path in Path("narrow").iterdir())
    [action] = Graph("narrow/controller.onnx")(observation=[[1]], first=[True])
    np.testing.assert_allclose(action, np.float32([[9 * np.log(2)]]), 1e-6, strict=True)


class Brightens(envfactory.Stage):
    def forward(self, values, state, statistics, rows):
        return values + 200, state


def test_bytes_wrap_round_as_they_do_live_though_none_is_inside():
    stacks = {"connectors": {"mine": {"_target_": f"{__name__}.Brightens"}, "scale": {"factor": 2}}}
    [path, _] = Pipeline.from_config(stacks, spaces.Box(0, 255, (2,), np.uint8), LINE).export("out")
    assert Graph(path)(observation=[[1, 100]])[0].tolist() == [[402, 88]]
    assert TensorProto.UINT8 not in kinds_inside(path)


def test_a_quantized_policy_keeps_its_bytes():
    policy = """(float[n,1] obs) => (float[n,1] y) <float step = {0.5}, uint8 zero = {9}, uint8 few = {13}>
        {weight = DequantizeLinear(few, step, zero)  y = Mul(obs, weight)}"""
    assert play(controller(policy, {}), [3, NAN]) == ([6, 6], [1])


@pytest.mark.trial
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_controller_with_rsl_rls_memory_equals_the_live_policy_across_episodes(kind):
    import torch
    from rsl_rl.models import RNNModel
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    config = ["connectors.views.names=[actor,critic]", "filters=mean_std", "actions.smooth.rate=0.5"]
    env = envfactory.make("env=Pendulum-v1", *config, "wrappers.time_limit.steps=7", "raw_info=true")
    env.reset(seed=0)
    for _ in range(6):
        env.step(np.ones(1))
    env.pipeline.freeze()

    def batch(seen):
        return TensorDict({key: torch.tensor(values[None]) for key, values in seen.items()}, [1])

    torch.manual_seed(0)
    sizes = {"hidden_dims": [16], "rnn_hidden_dim": 8, "rnn_num_layers": 2}
    actor = RNNModel(batch(env.reset()[0]), {"actor": ["actor"]}, "actor", 1, rnn_type=kind, **sizes).eval()
    runner = SimpleNamespace(alg=SimpleNamespace(get_policy=lambda: actor))  # all that its exporter reads
    OnPolicyRunner.export_policy_to_onnx(runner, ".")
    graph, robot = Graph(env.pipeline.export("out", "policy.onnx")[2]), env.unwrapped
    assert graph.inputs["state.policy.h"].shape == [1, 2, 8] and not any("critic" in name for name in graph.inputs)
    for _ in range(3):
        seen, info = env.reset()
        actor.reset()
        for time in range(7):
            [sent] = graph(observation=info["raw_obs"][None], first=[time == 0])
            seen, *_, info = env.step(actor(batch(seen))[0].detach().numpy())
            np.testing.assert_allclose(sent.item(), robot.last_u, atol=1e-6)


def test_the_largest_floats_are_valid_and_opposite_infinities_are_not():
    wide = spaces.Box(-np.inf, np.inf, (2,))
    Pipeline.from_config({}, wide, LINE).export("out")
    graph, largest = Graph("out/observation.onnx", 3), np.finfo(np.float32).max
    graph(observation=[[largest, largest], [INF, -INF], [-INF, 0]])
    assert graph.valid.tolist() == [True, False, False]
