"""LeRobot's and robomimic's layouts, on stand-ins with their names and dtypes, and chunks of recorded actions."""

import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tools import assert_same

import envfactory
from envfactory import DataError, Pipeline

LINE, IMAGE = spaces.Box(-99, 99, (1,), np.float32), spaces.Box(0, 255, (4, 5, 3), np.uint8)
ARM = spaces.Box(-4, 4, (2,), np.float32)
STACK = "connectors.frame_stack={size:2,axis:0}"
STATES, STACKED = np.float32([[1], [2], [3], [7], [8]]), [[1, 1], [1, 2], [2, 3], [7, 7], [7, 8]]
TABLE = {
    "observation.state": STATES,
    "action": np.full((5, 2), 2, np.float32),
    "next.reward": np.float32([0, 3, 3, 0, 3]),
    "next.done": np.array([False, True, True, True, True]),
    "next.success": np.zeros(5, bool),
    "timestamp": np.float32([0, 0.1, 0.2, 0, 0.1]),
    "frame_index": np.array([0, 1, 2, 0, 1]),
    "episode_index": np.array([4, 4, 4, 2, 2]),
    "index": np.arange(5),
    "task_index": np.zeros(5, int),
}


def pipeline(*overrides, space=LINE, actions=ARM):
    return Pipeline.from_config(envfactory.load_config(*overrides), space, actions)


def rows(table, index):
    return {name: column[index] for name, column in table.items()}


def without(table, *names):
    return {name: column for name, column in table.items() if name not in names}


def as_arrow(table):
    """LeRobot stores a vector of one number as that number."""
    import pyarrow as pa

    return pa.table({name: list(column.squeeze()) for name, column in table.items()})


TABLES = [pytest.param(form, marks=pytest.mark.trial) for form in (as_arrow, lambda x: as_arrow(x).to_pandas())]


@pytest.mark.parametrize("form", [dict, lambda x: {name: torch.tensor(x[name]) for name in x}, *TABLES])
def test_a_lerobot_table_comes_back_under_its_own_names(form):
    seen = pipeline(STACK, "actions=unsquash", "rewards.sign={}").transform(form(TABLE))
    assert seen.keys() == TABLE.keys()
    assert seen["observation.state"].tolist() == STACKED
    assert (seen["action"] == 0.5).all() and seen["next.reward"].tolist() == [0, 1, 1, 0, 1]
    assert seen["next.done"].tolist() == TABLE["next.done"].tolist()


@pytest.mark.parametrize("lacking", [(), ("frame_index",), ("episode_index",)])
def test_either_number_ends_an_episode_in_any_piece(lacking):
    stack, table = pipeline(STACK), without(TABLE, *lacking)
    for start in range(5):
        piece = stack.transform(rows(table, slice(start, None)), before=rows(table, slice(start)))
        assert piece["observation.state"].tolist() == STACKED[start:]


def test_cameras_go_through_the_stages_as_the_env_gives_them():
    space = spaces.Dict(agent_pos=LINE, pixels=spaces.Dict(top=IMAGE))
    pixels = np.random.default_rng(0).integers(0, 256, (5, *IMAGE.shape), np.uint8)
    table = TABLE | {"observation.images.top": torch.tensor(pixels).permute(0, 3, 1, 2) / 255}
    for stage, columns in ("grayscale", {"observation.images.top"}), ("flatten", set()):
        stages = pipeline(f"connectors.{stage}={{}}", space=space)
        seen, live = stages.transform(table), stages.normalize({"agent_pos": STATES, "pixels": {"top": pixels}})
        assert seen.keys() == TABLE.keys() | columns
        assert_same(*((seen[min(columns)], live["pixels"]["top"]) if columns else (seen["observation.state"], live)))
    assert_same(pipeline(space=IMAGE).transform(table)["observation.images.top"], pixels)
    with pytest.raises(DataError, match=r"or observation\.images\.top.*videos"):
        stages.transform(TABLE)


def test_frames_out_of_order_are_refused_where_that_matters():
    shuffled = rows(TABLE, [1, 4, 2, 0])
    assert_same(pipeline().transform(shuffled)["observation.state"], shuffled["observation.state"])
    with pytest.raises(DataError, match="frame_stack needs steps in order, but frame_index goes from 1 to 1"):
        pipeline(STACK).transform(shuffled)
    with pytest.raises(DataError, match="one frame"):
        pipeline().fit(rows(TABLE, place) for place in range(5))


def test_a_robomimic_file_is_read_once_its_dones_are_overruled():
    stack = pipeline(STACK, "actions.standardize={}", space=spaces.Dict(object=LINE))
    columns = {"obs/object": STATES[:4], "next_obs/object": STATES[1:], "obs/unused": STATES[:4], "states": STATES[:4]}
    columns |= {"actions": [[1.0, 1], [3, 3]] * 2, "actions_abs": np.ones((4, 2)), "rewards": [0.0, 0, 1, 1]}
    with h5py.File("low_dim.hdf5", "w") as file:
        file.create_group("data/demo_0").update(columns | {"dones": [0, 0, 1, 1]})
        demo = file["data/demo_0"]
        for refused, message in (file, "groups in"), (demo, "stays on"), (without(demo, "next_obs"), "stays on"):
            with pytest.raises(DataError, match=message):
                stack.fit(refused)
        for mended in without(demo, "dones"), {**demo, "episode_index": np.zeros(4)}:
            stack.fit(mended)
            seen = stack.transform(mended)
            assert seen["obs"]["object"].tolist() == [[1, 1], [1, 2], [2, 3], [3, 7]]
            assert seen["next_obs"]["object"].tolist() == [[1, 2], [2, 3], [3, 7], [7, 8]]
            assert seen["actions"][:, 0].tolist() == [-1, 1, -1, 1]


def test_episodes_of_one_step_are_not_taken_for_a_flag_that_stays_on():
    data = {"observations": STATES, "next_observations": [[2], [0], [0], [0], [0]], "dones": np.ones(5)}
    assert pipeline(STACK).transform(data)["observations"].tolist() == STATES.repeat(2, 1).tolist()
    with pytest.raises(DataError, match="stays on"):
        pipeline().transform(data | {"next_observations": np.roll(STATES, -1)})


@pytest.mark.parametrize(
    "name", ["is_terminal", "is_last", "episode_ends", "episode_starts", "eps_id", "traj_idx", "TimeLimit.truncated",
             "terminateds", "time_outs", "step_type", "acts", "action.joints", "motorCommand", "actions_abs", "ctrl"],
)  # fmt: skip
def test_a_column_that_looks_like_an_ending_or_an_action_is_refused(name):
    with pytest.raises(DataError, match=f"has {name}, which seems to"):
        pipeline().transform({"observations": STATES, name: np.zeros(5)})


def test_other_columns_pass_through_and_a_second_action_is_pointed_out(recwarn):
    names = "action_mask", "action_log_probs", "infos/action", "end_effector", "episode_return", "contact", "fraction"
    data = {"observations": STATES, "episode_index": 7} | dict.fromkeys(names, "as it is")
    assert without(pipeline().transform(data), "observations") == without(data, "observations") and not recwarn
    with pytest.warns(UserWarning, match="next_actions.*Only action is mapped"):
        pipeline().transform(TABLE | {"next_actions": TABLE["action"]})


def test_names_of_other_libraries_serve_many_agents():
    team = Pipeline.from_config({"rewards": ["sign"]}, {"a": LINE, "b": LINE}, {"a": ARM, "b": ARM})
    by_field = {"obs": {"a": STATES, "b": STATES}, "reward": {"a": [3] * 5, "b": [-3] * 5}, "done": [0] * 5}
    seen = team.transform(by_field)
    assert seen.keys() == by_field.keys() and seen["reward"]["b"].tolist() == [-1] * 5 and seen["done"] == [0] * 5
    assert team.transform({"a": TABLE})["a"]["next.reward"].tolist() == [0, 1, 1, 0, 1]


CHUNKED = "env=Pendulum-v1", "wrappers.time_limit.steps=7", "wrappers.chunk.size=3", "actions.standardize={}"


def demonstrated(seed):
    env, actions = envfactory.make(*CHUNKED[:2]), np.random.default_rng(seed).uniform(-2, 2, (7, 1)).astype("f")
    first, steps = env.reset(seed=seed)[0], [env.step(action) for action in actions]
    observations, rewards, _, truncations, _ = map(np.array, zip(*steps, strict=True))
    return {
        "observations": np.vstack([first, observations]),
        "actions": actions,
        "rewards": rewards,
        "truncations": truncations,
    }


def test_single_actions_become_the_chunks_that_a_live_env_takes():
    env = envfactory.make(*CHUNKED, "connectors.previous={}", "connectors.frame_stack.size=2", "rewards.scale.factor=2")
    env.pipeline.fit(episode := demonstrated(0))
    np.testing.assert_allclose(
        env.pipeline.statistics()["actions.standardize"]["mean"], episode["actions"].mean(), 1e-6
    )
    seen = env.pipeline.transform(episode)
    assert seen["actions"].shape == (7, 3, 1) and seen["actions_is_pad"].sum(axis=1).tolist() == [0] * 5 + [1, 2]
    assert_same(seen["actions"][1, :2], seen["actions"][0, 1:])
    assert_same(env.reset(seed=0)[0], seen["observations"][0])
    for step, following in (0, 3), (3, 6), (6, 7):
        observation, reward, _, truncated, _ = env.step(seen["actions"][step])
        np.testing.assert_allclose(observation, seen["observations"][following], 1e-5)
        assert (reward, truncated) == (pytest.approx(seen["rewards"][step]), seen["truncations"][step])
    with pytest.raises(DataError, match="pass wrapped=True"):
        env.pipeline.transform(episode | {"actions": seen["actions"]})


def test_chunks_of_a_table_are_those_of_its_episodes():
    stages, episodes = envfactory.make(*CHUNKED, "connectors=stacked").pipeline, [demonstrated(0), demonstrated(1)]
    episodes = [
        one | {"observations": one["observations"][:-1], "next_obs": one["observations"][1:]} for one in episodes
    ]
    table = {name: np.concatenate([one[name] for one in episodes]) for name in episodes[0]}
    stages.fit(table)
    whole = stages.transform(table)
    assert_same(rows(whole, slice(7, None)), stages.transform(episodes[1]))
    assert_same(whole["next_obs"][:4], whole["observations"][3:7])
    piece = stages.transform(rows(table, slice(11, None)), before=rows(table, slice(11)))
    assert_same(piece, rows(whole, slice(11, None)))
    assert stages.transform(rows(table, slice(0)))["actions"].shape == (0, 3, 1)


@pytest.mark.parametrize(
    "more",
    [
        {"dones_float": np.zeros(5)},
        {"done_mask": np.zeros(5)},
        {"path_lengths": [3, 2]},
        {"discount": [1, 1, 0, 1, 0]},
        {"timestep": [0, 1, 2, 0, 1]},
        {"meta": {"episode_ends": [3, 5]}},
        {"next": {"done": np.zeros(5)}},
    ],
    ids=min,
)
def test_an_ending_is_noticed_by_its_numbers_and_inside_a_group(more):
    with pytest.raises(DataError, match="seems to say where episodes end"):
        pipeline(STACK).transform({"observations": STATES} | more)


def test_a_discount_or_a_count_within_one_episode_passes_through():
    more = {"discount": [0, 1, 1, 1, 0], "step": np.arange(5), "action_mask": np.zeros(5), "mask": np.ones((5, 2))}
    assert pipeline(STACK).transform({"observations": STATES} | more).keys() == {"observations", *more}


def test_a_batch_that_splits_an_episode_needs_the_steps_before_it():
    stack, head, tail = pipeline(STACK, "filters=mean_std"), rows(TABLE, slice(1)), rows(TABLE, slice(2, None))
    for call in (lambda: stack.fit([head, tail]), lambda: stack.transform(tail, before=head)):
        with pytest.raises(DataError, match="begins at the frame_index 2"):
            call()
    assert len(pipeline().transform(tail)["action"]) == 3
    with pytest.raises(DataError, match="episode_index 0 don't stand together"):
        stack.transform({"observations": STATES, "episode_index": [0, 1, 0, 1, 0]})


def test_a_fit_with_no_steps_is_refused_by_standardize():
    with pytest.raises(DataError, match="no steps"):
        pipeline("actions.standardize={}").fit([])
