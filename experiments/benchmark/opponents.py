"""Connect four against a small network, which is called once for all games or once for each."""

from functools import partial

import torch
from torch import nn

import envfactory
from experiments.benchmark.cases import Case

GAMES = 64


def against_a_network(batched):
    envs = envfactory.make("self_play", f"num_envs={GAMES}", f"wrappers.opponent.batched={batched}")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(84, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 7))

    @torch.no_grad()
    def sample(seen, action_mask):
        logits = network(torch.as_tensor(seen["observation"], dtype=torch.float32))
        logits = logits.masked_fill(torch.as_tensor(action_mask == 0), -torch.inf)
        return torch.distributions.Categorical(logits=logits).sample().numpy()

    envs.call("set_opponent", (lambda agent, seen, masks: sample(seen, masks)) if batched else sample)
    seen = envs.reset(seed=0)[0]

    def step():
        seen.update(envs.step(seen["action_mask"].argmax(axis=1))[0])

    return step


END_TO_END = [
    Case(
        f"Connect four against a batched network, {GAMES} envs",
        "Our unbatched opponent",
        partial(against_a_network, True),
        partial(against_a_network, False),
        GAMES,
    )
]
