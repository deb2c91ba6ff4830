"""A Stable-Baselines3 policy as an ONNX graph that gives what `predict(deterministic=True)` does."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel

from envfactory.files import write_atomically
from envfactory.spaces.structure import ACTION_MASK, Space


class _Deterministic(torch.nn.Module):
    def __init__(self, policy: Any, space: Space, takes_masks: bool) -> None:
        super().__init__()
        self.policy, self.leaves, self.takes_masks = policy, _leaves(space), takes_masks

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves, memory = inputs[: len(self.leaves)], inputs[len(self.leaves) :]
        policy, given = self.policy, dict(zip(self.leaves, leaves, strict=True))
        for key, expected in _leaves(policy.observation_space).items():
            if expected.shape != self.leaves[key].shape:  # SB3 has put an image's channels first
                given[key] = given[key].permute(0, 3, 1, 2)
        masks = {"action_masks": given[ACTION_MASK] != 0} if self.takes_masks else {}
        space, observations = policy.action_space, given.get(None, given)
        if memory:
            actions, memory = _recurrent_step(policy, observations, memory)
        else:
            actions = policy._predict(observations, deterministic=True, **masks)
        actions = actions.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            low, high = torch.tensor(space.low), torch.tensor(space.high)
            actions = low + (actions + 1) * (high - low) / 2 if policy.squash_output else actions.clamp(low, high)
        return actions.to(torch.tensor(np.zeros((), space.dtype)).dtype), *memory


def _recurrent_step(policy: Any, observations: Any, memory: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, Any]:
    """The policy's own way branches on whether an episode starts, which a graph can't."""
    features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
    latent, memory = policy.lstm_actor(features[None], memory)
    return policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(latent[0])).mode(), memory


def _leaves(space: Space) -> dict[Any, Space]:
    """SB3 takes one array, or one flat Dict of them."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def export_policy(policy: Any, space: Space, takes_masks: bool, path: Path) -> None:
    """`space` is the env's, before SB3 transposes its images."""
    module = _Deterministic(copy.deepcopy(policy).cpu(), space, takes_masks).eval()
    # Two rows, since an axis of one would be taken for a constant.
    examples = tuple(torch.tensor(np.ones((2, *leaf.shape), leaf.dtype)) for leaf in module.leaves.values())
    memories = ["h", "c"] if (lstm := getattr(policy, "lstm_actor", None)) else []
    free = [{0: torch.export.Dim.AUTO}] * len(examples) + [{1: torch.export.Dim.AUTO}] * len(memories)
    examples += tuple(torch.zeros(lstm.num_layers, 2, lstm.hidden_size) for _ in memories if lstm)
    names = ["observation" if key is None else f"observation.{key}" for key in module.leaves]
    # A distribution's checks of its own arguments read values, which a graph can't.
    validates = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        program: Any = torch.onnx.export(
            module,
            examples,
            input_names=[*names, *(f"{name}_in" for name in memories)],
            output_names=["action", *(f"{name}_out" for name in memories)],
            dynamic_shapes=(({0: torch.export.Dim("batch")}, *free[1:]),),
            verbose=False,
        )
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
    write_atomically(path, program.model_proto.SerializeToString())
