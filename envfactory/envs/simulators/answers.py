"""What a simulator's `reset` and `step` must return. One env and every backend read it here."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.errors import DataError

SHIMMY = "Convert it with shimmy, as in env=shimmy:GymV21Environment-v0 env_kwargs.env_id=ITS_ID."


def read_reward(reward: Any) -> float:
    try:
        return float(reward)
    except (TypeError, ValueError):
        values = np.ravel(np.array(reward, object))
        if len(values) != 1 or not isinstance(values[0], int | float | np.number):
            ones = ",".join(["1"] * len(values)) if 1 < len(values) < 10 else "..."
            raise DataError(
                f"the reward is {reward!r:.60}; it must be one number for each agent. If these are objectives, weigh "
                f"them, as in wrappers.scalarize.weights=[{ones}]. If each is an agent's, set wrappers.to_agents={{}}."
            ) from None
        return float(values[0])


def read_info(info: Any) -> dict[Any, Any]:
    """A dict that is not the env's own."""
    if not isinstance(info, Mapping):
        raise DataError(f"the info is {info!r:.60}; it must be a dict, which may be empty")
    return {**info}


def reset(env: Any, **arguments: Any) -> tuple[Any, dict[Any, Any]]:
    """Reset a single or a parallel env, and return its observation and info."""
    try:
        answer = env.reset(**arguments)
    except (TypeError, ValueError) as error:
        name_old_api(error)
        raise
    if not (isinstance(answer, tuple | list) and len(answer) == 2 and isinstance(answer[1], Mapping)):
        raise _old_api(f"reset returned {answer!r:.60}, not an observation and an info dict")
    return answer[0], {**answer[1]}


def name_old_api(error: Exception) -> None:
    """Raise a `DataError` if the old gym API, or Safety-Gymnasium's, caused this error.

    Their answers break the first wrapper that unpacks them. Reading that error costs nothing for each step, and
    leaves in peace an old env that one of the user's wrappers converts.
    """
    text = str(error)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper_reset = frame.f_code.co_name == "reset" and isinstance(frame.f_locals.get("self"), gym.Wrapper)
    if "(expected 5, got 4)" in text:
        raise _old_api("step returned four values, with one flag for terminated and truncated") from error
    if "too many values to unpack (expected 5" in text and frame.f_code.co_name == "step":
        raise DataError(
            "step returned more than five values, as Safety-Gymnasium's does with its cost. Use the id that it "
            "registers for Gymnasium, as in env=safety_gymnasium:SafetyPointGoal1Gymnasium-v0, or put its "
            "SafetyGymnasium2Gymnasium round an env that you make. Then metrics.-cost=sum scores the cost in info."
        ) from error
    if found := re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", text):
        raise _old_api(f"reset takes no {found[1]}") from error
    if in_wrapper_reset and re.search(r"to unpack \(expected 2|cannot unpack", text):
        raise _old_api("reset did not return an observation and an info dict") from error


def _old_api(what: str) -> DataError:
    return DataError(f"{what}. That is the old gym API. {SHIMMY}")
