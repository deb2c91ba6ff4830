"""The real gymnax and JaxMARL, live and as pure functions."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_id import STACKS, check_against_numpy, close, own_states
from tools import python

import envfactory
from envfactory import ConfigError, DataError

pytestmark = pytest.mark.trial

CARTPOLE, SPREAD = "env=gymnax/CartPole-v1", "env=jaxmarl/MPE_simple_spread_v3"
SMAX = "env=jaxmarl/HeuristicEnemySMAX", "env_kwargs={num_allies:2,num_enemies:2}"


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def test_gymnax_gives_its_own_numbers_across_an_end():
    import gymnax

    env = envfactory.make(CARTPOLE, "num_envs=4", "env_kwargs={gravity:12,max_steps_in_episode:12}")
    own, params = gymnax.make("CartPole-v1")
    params = params.replace(gravity=12, max_steps_in_episode=12)
    own_step, starts, flags = jax.jit(jax.vmap(own.step, (0, 0, 0, None))), [np.array(env.reset(seed=0)[0])], []
    for time in range(30):
        action = np.array([0, 1, time % 2, 1 - time % 2])
        *_, reward, terminated, truncated, expected = own_step(keys(4), own_states(env), action, params)
        seen, *ours, info = env.step(action)
        close([info.get("final_obs", seen), *ours], [expected["final_observation"], reward, terminated, truncated])
        starts.append(np.array(seen)[terminated | truncated])
        flags.append([terminated.any(), truncated.any()])
    starts = np.concatenate(starts)
    assert isinstance(seen, jax.Array) and np.any(flags, axis=0).all()
    assert len(np.unique(starts, axis=0)) == len(starts) > 8 and abs(starts).max() <= 0.05


def test_jaxmarl_gives_its_own_numbers_and_its_limit_truncates():
    import jaxmarl

    env = envfactory.make(SPREAD, "num_envs=2", "env_kwargs.max_steps=3")
    env.reset(seed=0)
    own_step, over = jax.jit(jax.vmap(jaxmarl.make("MPE_simple_spread_v3", max_steps=3).step_env)), []
    for _ in range(8):
        action = env.action_space.sample()
        expected, _, paid, dones, _ = own_step(keys(2), own_states(env), action)
        seen, rewards, terminated, truncated, info = env.step(action)
        over.append(bool(dones.pop("__all__").all()))
        close([info.get("final_obs", seen), rewards, truncated], [expected, paid, dones])
        assert not np.any([*terminated.values()])
    assert sum(over) == 2
    close(env.state(), jnp.concat([*seen.values()], axis=1))


def test_smax_has_its_state_and_masks_and_a_dead_unit_leaves():
    env = envfactory.make(*SMAX, "num_envs=4", "agent_layout=stacked")
    env.reset(seed=0)
    own, left, over = env.unwrapped.simulator.env, False, False
    read = jax.jit(jax.vmap(lambda state: (own.get_avail_actions(state), own.get_world_state(state))))
    for _ in range(60):
        *_, terminated, truncated, info = jax.device_get(env.step(np.full((4, 2), 4)))  # they stand still, and are shot
        (masks, state), acting = read(own_states(env)), info["acting"]
        close([info["action_mask"][acting], info["state"]], [np.stack([*masks.values()], axis=1)[acting], state])
        close(acting, own_states(env).state.unit_alive[:, :2])
        left, over = left or not acting.all(), over or (info["done"] & terminated.any(axis=1)).any()
        assert not truncated.any()
    assert left and over


def test_gymnax_in_jax_gives_the_numbers_of_numpy():
    extras = "wrappers.frame_skip.skip=2", "rewards.add_info.weights={discount:2}", "metrics.discount=mean"
    info = check_against_numpy(CARTPOLE, "num_envs=5", *STACKS, *extras, steps=20)
    assert info["episode"].keys() == {"r", "l", "discount"}


@pytest.mark.parametrize(
    "layout", [["agent_layout=dict"], ["agent_layout=stacked", "filters.pad={}", "actions.pad={}"]]
)
def test_a_game_of_unlike_agents_in_jax_gives_the_numbers_of_numpy(layout):
    game = "env=jaxmarl/MPE_simple_speaker_listener_v4", "num_envs=6", "wrappers.time_limit.steps=3"
    stacks = "filters=mean_std", "state_filters=mean_std", "rewards.team={}"
    check_against_numpy(*game, *stacks, *layout, steps=7, tolerance=1e-2)


def test_seeds_under_vmap_learn_apart_and_evaluation_follows():
    env = envfactory.make_functional(CARTPOLE, "num_envs=3", "filters=mean_std", "rewards.scale.factor=2")
    evaluation = envfactory.make_eval(env, "num_envs=2")

    def run(key):
        return jax.lax.scan(lambda state, _: (env.step(state, jnp.ones(3, int))[0], 0), env.reset(key)[0], length=4)[0]

    start = jax.jit(evaluation.reset)
    before, states = start(keys(1)[0])[1], jax.jit(jax.vmap(run))(keys(2))
    with pytest.raises(DataError, match="Store each of them"):
        env.store(states)
    first, second = (jax.tree.map(lambda x, at=at: x[at], states) for at in range(2))
    given = start(keys(1)[0], first)[1]
    env.store(first)
    state, after = start(keys(1)[0])
    close(after, given)
    assert not np.allclose(before, after) and (jax.jit(evaluation.step)(state, np.ones(2, int))[2] == 1).all()
    env.store(second), env.store(second)
    assert env.pipeline.statistics()["filters.mean_std"]["count"] == 2 * 3 * 5


POOLED = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import envfactory, numpy as np
from jax.sharding import PartitionSpec as P

config = "env=gymnax/CartPole-v1", "num_envs=3", "filters=mean_std", "wrappers.time_limit.steps=4", "raw_info=true"
env = envfactory.make_functional(*config, axis_name="devices")

def run(key):
    def step(state, _):
        state, *_, info = env.step(state, np.ones(3, int))
        return state, (info["final_info"]["raw_obs"], info["raw_obs"], info["_episode"])
    state = env.reset(key)[0]
    world = state.simulator.world[1]
    first = jax.numpy.stack([world.x, world.x_dot, world.theta, world.theta_dot], axis=1)
    return jax.tree.map(lambda x: x[None], (first, *jax.lax.scan(step, state, length=6)))

spread = jax.shard_map(run, mesh=jax.make_mesh((2,), ("devices",)), in_specs=P(), out_specs=P("devices"))
first, states, seen = jax.jit(spread)(jax.random.key(0))
first, (last, new, ended) = jax.device_get((first, seen))
samples = np.concatenate([first.reshape(-1, 4), last.reshape(-1, 4), new[ended]])
assert not np.allclose(first[0], first[1])
env.store(states)
env.store(states._replace(stages=jax.tree.map(lambda x: np.asarray(x)[1], states.stages)))
learnt = env.pipeline.statistics()["filters.mean_std"]
np.testing.assert_allclose([learnt["mean"], learnt["var"]], [samples.mean(0), samples.var(0)], atol=1e-6)
print(learnt["count"], envfactory.make(*config, "device=cpu:1").unwrapped.reset()[0].device.id)
"""


def test_devices_pool_their_statistics_and_count_each_sample_once():
    assert [*map(float, python(POOLED).split())] == [2 * 3 * (1 + 6 + 1), 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (["env=gymnax/Cartpole"], "Did you mean CartPole-v1"),
        ([CARTPOLE, "env_kwargs.gravty=1"], "Did you mean gravity"),
        ([CARTPOLE, "device=cpu:3"], "JAX has only"),
        (["env=jaxmarl/MPE_simple_spread"], "Did you mean MPE_simple_spread_v3"),
        ([SPREAD, "env_kwargs.n_agents=2"], "Did you mean num_agents"),
        (["env=jaxmarl/storm"], "can be made by id"),
    ],
)
def test_a_misspelling_is_named(config, message):
    with pytest.raises(ConfigError, match=message):
        envfactory.make(*config)


def test_a_misspelt_key_of_info_is_refused_as_the_step_is_traced():
    env = envfactory.make_functional(CARTPOLE, "rewards.add_info.weights={discont:1}")
    with pytest.raises(DataError, match="Did you mean discount"):
        jax.eval_shape(lambda key: env.step(env.reset(key)[0], np.ones(1, int)), keys(1)[0])


def test_pure_functions_refuse_what_could_not_reach_them():
    config = "env=gymnax/CartPole-v1", "filters=mean_std", "rewards.scale.factor=1"
    env, halved = envfactory.make_functional(*config), envfactory.make_functional(*config, "rewards.scale.factor=0.5")
    state, _ = env.reset(jax.random.key(0))
    with pytest.raises(ConfigError, match="Make another"):
        envfactory.update(env, "rewards.scale.factor=0.5")
    state, _, reward, *_ = halved.step(state, np.zeros(1, int))
    halved.store(state)
    assert reward.tolist() == [0.5] and halved.pipeline.statistics()["filters.mean_std"]["count"] == 2
    with pytest.raises(ConfigError, match="can't be copied"):
        copy.deepcopy(env.env)
    env.pipeline.freeze()
    with pytest.raises(ConfigError, match="frozen"):
        env.reset(jax.random.key(0))


def test_pure_functions_keep_the_tallies_of_a_skip_to_themselves():
    env = envfactory.make_functional(CARTPOLE, "metrics={discount:sum}", "wrappers.frame_skip.skip=50")
    info = env.step(env.reset(jax.random.key(0))[0], np.zeros(1, int))[-1]
    assert info["final_info"].keys() == {"discount"} and not any("/" in key for key in info)
    assert info["episode"]["discount"] == info["episode"]["r"] - 1  # the last frame's discount is 0
