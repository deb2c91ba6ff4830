"""What simulators work out from their attributes once, and must work out again when those are drawn anew."""

import sys
from collections.abc import Sequence, Set
from typing import Any

from envfactory.errors import ConfigError


class Derived:
    def __init__(self) -> None:
        self._scratch: Any = None  # MuJoCo works in an MjData, and would overwrite the state in the simulator's own

    def refresh(self, holders: Sequence[Any], names: Set[str]) -> None:
        """`holders` are the objects on the way to the attributes that changed, which have these `names`."""
        cartpole, mujoco = map(sys.modules.get, ("gymnasium.envs.classic_control.cartpole", "mujoco"))
        for cart in holders:
            if cartpole and isinstance(cart, cartpole.CartPoleEnv):
                if names & {"masspole", "masscart"}:
                    cart.total_mass = cart.masspole + cart.masscart
                if names & {"masspole", "length"}:
                    cart.polemass_length = cart.masspole * cart.length
        if mujoco:
            for model in {
                id(one): one for one in map(_bare_model, holders) if isinstance(one, mujoco.MjModel)
            }.values():
                self._set_constants(mujoco, model)

    def _set_constants(self, mujoco: Any, model: Any) -> None:
        if self._scratch is None or self._scratch.model is not model:
            self._scratch = mujoco.MjData(model)
        try:
            mujoco.mj_setConst(model, self._scratch)
        except mujoco.FatalError as error:
            raise ConfigError(f"wrappers.randomize: MuJoCo refuses a draw ({error}). Change the attributes.") from None


def _bare_model(holder: Any) -> Any:
    """dm_control wraps MuJoCo's model, and its `physics.named.model` leads to it through the physics alone."""
    if not any(base.__module__.startswith("dm_control.mujoco") for base in type(holder).__mro__):
        return holder
    return getattr(getattr(holder, "model", holder), "ptr", None)
