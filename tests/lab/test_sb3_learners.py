import contextlib

import numpy as np
import onnxruntime
import pytest
from gymnasium.vector.utils import batch_space
from onnx_graph import Graph

import envfactory
from envfactory.config.load import read_config
from envfactory.lab.learners import read_learner
from envfactory.lab.learners.base import Turn

SMALL = "learner.kwargs.policy_kwargs.net_arch=[8]"
SHORT = "steps=40", "evaluation={episodes:2,times:1,max_steps:20}", SMALL
OFF_POLICY = "learner.kwargs={learning_starts:20,batch_size:8,buffer_size:100}"
ROLLOUTS = "learner.kwargs={n_steps:16,batch_size:16}"
PENDULUM, CARTPOLE = "env=Pendulum-v1", "env=CartPole-v1"
MASKED = "env=trainer_envs:OneLegalMove"


def trial(*values):
    return pytest.param(*values, marks=pytest.mark.trial)


@pytest.mark.parametrize(
    ("algorithm", "overrides"),
    [
        ("sac", [PENDULUM, OFF_POLICY, "learner.kwargs.policy_kwargs.activation_fn=torch.nn.ELU"]),
        ("MaskablePPO", [MASKED, ROLLOUTS, "num_envs=2"]),
        trial("MaskablePPO", [MASKED, ROLLOUTS, "env_kwargs.where=observation"]),
        trial("TD3", [PENDULUM, OFF_POLICY, "learner.kwargs={action_noise:0.1,train_freq:[2,step]}"]),
        trial("DDPG", [PENDULUM, OFF_POLICY]),
        trial("DQN", ["env=Taxi-v4", OFF_POLICY, "learner.ignore_mask=true", "connectors=flat"]),
        trial("A2C", ["mpe"]),
        trial("TQC", [PENDULUM, OFF_POLICY]),
        trial("CrossQ", [PENDULUM, OFF_POLICY]),
        trial("QRDQN", [CARTPOLE, OFF_POLICY]),
        trial("TRPO", [CARTPOLE, ROLLOUTS]),
        trial("RecurrentPPO", [CARTPOLE, ROLLOUTS, "num_envs=2"]),
        trial("ARS", [CARTPOLE, "learner.kwargs.n_delta=2"]),
    ],
)
def test_it_trains_and_its_saved_weights_score_the_same(cli, algorithm, overrides):
    learner = "learner=sb3", f"learner.algorithm={algorithm}"
    result = cli("run", *overrides, *learner, "filters=mean_std", *SHORT, "hydra.run.dir=run", "--json").json
    assert result["steps"] >= 40
    assert cli("evaluate", "run", "--json").json["returns"] == result["returns"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([MASKED, "learner=ppo"], "MaskablePPO"),
        ([MASKED, "learner=ppo", "env_kwargs.where=observation"], "MaskablePPO"),
        ([MASKED, "learner=sb3", "learner.algorithm=DQN", "env_kwargs.where=method"], "ignore_mask"),
        ([CARTPOLE, "learner=sb3", "learner.algorithm=MaskablePPO"], "gives none"),
        ([CARTPOLE, "learner=sb3", "learner.algorithm=SAC"], "SAC refused"),
        ([CARTPOLE, "learner=sb3", "learner.algorithm=SACC"], "Did you mean SAC"),
        ([PENDULUM, "learner=sb3", "learner.algorithm=SAC", "learner.kwargs.replay_buffer_class=No"], "buffer_class"),
    ],
)
def test_refusals(cli, overrides, message):
    done = cli("run", *overrides)
    assert (done.status, message in done.err) == (2, True), done.err


@contextlib.contextmanager
def learner_on(*overrides):
    config = envfactory.load_config(*overrides, "learner=sb3", SMALL)
    learner = read_learner(read_config(config).learner)[0]
    with contextlib.closing(envfactory.make(config)) as env:
        learner.setup(env, 0)
        yield learner, env


def test_weights_of_another_shape_are_refused():
    with (
        learner_on(PENDULUM) as (one, _),
        learner_on(CARTPOLE) as (other, _),
        pytest.raises(envfactory.ConfigError, match="do not fit"),
    ):
        one.load_weights(other.weights())


@pytest.mark.trial
@pytest.mark.parametrize(
    "overrides",
    [
        [PENDULUM, "learner.algorithm=SAC"],
        [PENDULUM, "connectors.time_aware.flatten=false"],
        [MASKED, "env_kwargs.where=observation", "learner.algorithm=MaskablePPO"],
        ["env=ALE/Pong-v5", "connectors.resize.shape=[40,44]", "learner.algorithm=DQN", OFF_POLICY],
    ],
)
def test_the_exported_policy_acts_as_the_learner_does(overrides):
    with learner_on(*overrides) as (learner, env):
        random = np.random.default_rng(0)
        learner.load_weights({name: random.normal(size=one.shape) / 2 for name, one in learner.weights().items()})
        learner.export_onnx("policy.onnx")
        session = onnxruntime.InferenceSession("policy.onnx")
        for rows in (1, 9):
            (space := batch_space(env.observation_space, rows)).seed(0)
            seen = space.sample()
            leaves = {f"observation.{key}": seen[key] for key in seen} if type(seen) is dict else {"observation": seen}
            expected = learner.act(Turn(None, seen, np.ones(rows, bool), leaves.get("observation.action_mask")))
            [actions] = session.run(None, leaves)
            np.testing.assert_allclose(actions, expected, atol=1e-4, strict=True)


def test_a_controller_remembers_as_recurrent_ppo_does():
    with learner_on(PENDULUM, "learner.algorithm=RecurrentPPO") as (learner, env):
        random = np.random.default_rng(0)
        learner.load_weights({name: random.normal(size=one.shape) / 9 for name, one in learner.weights().items()})
        learner.export_onnx("policy.onnx")
        graph = Graph(env.pipeline.export("out", "policy.onnx")[2], 3)
        for time, seen in enumerate(random.uniform(-1, 1, (9, 3, 3)).astype(np.float32)):
            first = time % np.array([2, 4, 9]) == 0
            expected = learner.act(Turn(None, seen, first, None))
            np.testing.assert_allclose(graph(observation=seen, first=first)[0], expected, atol=1e-4)


def test_a_policy_that_needs_a_mask_from_info_is_not_exported():
    with (
        learner_on(MASKED, "learner.algorithm=MaskablePPO") as (learner, _),
        pytest.raises(envfactory.ConfigError, match="in info"),
    ):
        learner.export_onnx("policy.onnx")
