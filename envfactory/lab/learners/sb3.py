"""The algorithms of Stable-Baselines3 and sb3-contrib, as learners."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError, located, suggest
from envfactory.imports import locate, require
from envfactory.interop import to_sb3
from envfactory.interop.trainers.sb3 import masks
from envfactory.lab.learners.base import Learner, Turn
from envfactory.spaces.flat import content_kind
from envfactory.spaces.structure import ACTION_MASK, Space
from envfactory.stages.params import param, read_arguments

_PACKAGES = ("stable_baselines3", "sb3_contrib")
_SET_BY_US = ("policy", "env", "seed")
_SMALLEST_CNN_SIDE = 36


class _Sb3Learner(Learner):
    policy: str | None = param("null picks the Mlp, Cnn or MultiInput policy by the space", default=None)
    kwargs: dict[str, Any] | None = param("the algorithm's arguments, as in `learner.kwargs.gamma=0.9`", default=None)

    _resets_each_env = True

    def _algorithm_name(self) -> str:
        raise NotImplementedError

    def _may_ignore_mask(self) -> bool:
        return False

    def setup(self, env: Any, seed: int | None) -> None:
        algorithm, self._rows = _find_algorithm(self._algorithm_name()), to_sb3(env)
        space = self._rows.observation_space
        self._takes_masks = "action_masks" in inspect.signature(algorithm.predict).parameters
        self._memories: dict[Any, Any] = {}  # a recurrent policy's state, by agent
        if masks.is_in(space):
            self._check_masks(given=True)
        arguments = _arguments(algorithm, self.kwargs or {}, self._rows.action_space)
        kind = _policy_kind(space)
        fitting = next((name for name in algorithm.policy_aliases if name.startswith(kind)), f"{kind}Policy")
        device = "auto" if kind == "Cnn" else "cpu"  # a GPU only slows a small network down
        try:
            self._model = algorithm(self.policy or fitting, self._rows, seed=seed, **{"device": device} | arguments)
        except (AssertionError, ValueError, TypeError, NotImplementedError, RuntimeError, MemoryError) as error:
            raise ConfigError(
                f"learner: {algorithm.__name__} refused this env or learner.kwargs={self.kwargs or {}}: {error}"
            ) from error

    def _check_masks(self, given: bool) -> None:
        if given and not (self._takes_masks or self._may_ignore_mask()):
            raise ConfigError(
                f"{self._algorithm_name()} would ignore the env's {ACTION_MASK} and make illegal moves. Use "
                "learner=sb3 learner.algorithm=MaskablePPO. If they are harmless, learner=sb3 has ignore_mask=true."
            )
        if self._takes_masks and not given:
            raise ConfigError(
                f"{self._algorithm_name()} needs an {ACTION_MASK} in the observation or in info, and this env gives "
                "none. Use learner.algorithm=PPO."
            )

    def learn(self, env: Any, steps: int, progress: Callable[[int], None]) -> None:
        model, check = self._model, lambda: self._check_masks(self._rows.has_attr(masks.METHOD))

        class Watch(require("stable_baselines3.common.callbacks").BaseCallback):  # type: ignore[misc]
            def _on_training_start(self) -> None:
                check()  # a mask in info is first seen at the reset

            def _on_step(self) -> bool:
                progress(model.num_timesteps)
                return True

        model.learn(steps, Watch())

    def act(self, turn: Turn) -> Any:
        if self._takes_masks:
            return self._model.predict(turn.observations, deterministic=True, action_masks=turn.action_mask)[0]
        memory = None if turn.starting.all() else self._memories.get(turn.agent)
        actions, self._memories[turn.agent] = self._model.predict(turn.observations, memory, turn.starting, True)
        return actions

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._model.policy.state_dict().items()}

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        tensors = {name: require("torch").tensor(array) for name, array in weights.items()}
        try:
            self._model.policy.load_state_dict(tensors)
        except RuntimeError as error:
            raise ConfigError(f"the weights do not fit this learner's policy on this env: {error}") from None

    def export_onnx(self, path: str | Path, agent: object = None) -> None:
        """Write the policy that `act` plays as an ONNX file, with a free batch axis.

        Its inputs are `observation`, or `observation.KEY` for each entry of a Dict, and its output is `action`.
        """
        require("onnxscript")
        from envfactory.interop.trainers.sb3.onnx import export_policy

        if self._takes_masks and not masks.is_in(self._rows.observation_space):
            raise ConfigError(f"the policy needs the {ACTION_MASK} in info, which a graph can't see. Observe the mask.")
        export_policy(self._model.policy, self._rows.observation_space, self._takes_masks, Path(path))


class Ppo(_Sb3Learner, name="ppo"):
    """Stable-Baselines3's PPO, through `to_sb3`, scored on its most likely actions. Needs the extra `sb3`.

    It trains on whole rollouts, so it may take up to one more than `steps` asks for. It refuses an env that gives an
    action mask.
    """

    def _algorithm_name(self) -> str:
        return "PPO"


class Sb3(_Sb3Learner, name="sb3"):
    """Any algorithm of Stable-Baselines3 or sb3-contrib, scored on its most likely actions. Needs the extra `sb3`.

    In `kwargs`, a class is given by name, as in `replay_buffer_class: HerReplayBuffer` or
    `activation_fn: torch.nn.ReLU`, and `action_noise` is the standard deviation of normal noise.
    """

    algorithm: str = param("its name, such as SAC, TD3, DQN, A2C, TQC, MaskablePPO or RecurrentPPO", default="PPO")
    ignore_mask: bool = param("let an algorithm that takes no action mask make illegal moves", default=False)

    def _algorithm_name(self) -> str:
        return self.algorithm

    def _may_ignore_mask(self) -> bool:
        return self.ignore_mask


def _find_algorithm(wanted: str) -> Any:
    names = []
    for package in map(require, _PACKAGES):
        for name in package.__all__:
            if hasattr(found := getattr(package, name), "policy_aliases"):
                if name.lower() == wanted.lower():
                    return found
                names.append(name)
    raise ConfigError(f"learner.algorithm is {wanted}, which SB3 and sb3-contrib don't have. {suggest(wanted, names)}")


def _policy_kind(space: Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInput"
    is_image = isinstance(space, spaces.Box) and len(space.shape) == 3 and content_kind("", space) == "image"
    return "Cnn" if is_image and sorted(space.shape)[1] >= _SMALLEST_CNN_SIDE else "Mlp"


def _arguments(algorithm: Any, written: dict[str, Any], action_space: Space) -> dict[str, Any]:
    """With the objects that YAML can only name."""
    arguments = _with_classes(read_arguments(algorithm, written, "learner.kwargs"), "learner.kwargs")
    if taken := [name for name in _SET_BY_US if name in arguments]:
        raise ConfigError(f"learner.kwargs.{taken[0]} is set from the config. Set seed, env or learner.policy.")
    if isinstance(arguments.get("train_freq"), list):
        arguments["train_freq"] = tuple(arguments["train_freq"])
    if (deviation := arguments.get("action_noise")) is not None:
        if not isinstance(deviation, int | float):
            raise ConfigError(f"learner.kwargs.action_noise is {deviation}. Give a standard deviation, such as 0.1.")
        zeros = np.zeros(action_space.shape)
        arguments["action_noise"] = locate("stable_baselines3.common.noise.NormalActionNoise")(zeros, zeros + deviation)
    return arguments


def _with_classes(arguments: Mapping[str, Any], path: str) -> dict[str, Any]:
    resolved = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            resolved[name] = _with_classes(value, f"{path}.{name}")
        elif isinstance(value, str) and str(name).endswith(("_class", "activation_fn")):
            with located(f"{path}.{name}"):
                resolved[name] = locate(value if "." in value else f"stable_baselines3.{value}")
    return resolved
