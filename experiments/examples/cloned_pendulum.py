"""From demonstrations on Pendulum to a controller that acts in chunks. Needs torch and the extra `onnx`.

python cloned_pendulum.py [SEED]
python onnx_loop.py robot/controller.onnx Pendulum-v1
"""

import sys

import gymnasium
import numpy as np
import torch

import envfactory

CHUNK = 4


def expert(observation):
    """Pumps in the energy that the top needs, and balances once it is near."""
    cos, sin, speed = observation
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        torque = np.sign(speed) * (15 * (1 - cos) - speed**2 / 2)
    return np.float32([np.clip(torque, -2, 2)])


def demonstrate(robot, seed):
    """One episode as a robot would log it, with one action in each step."""
    observations, actions = [robot.reset(seed=seed)[0]], []
    for _ in range(80):
        actions.append(expert(observations[-1]))
        observations.append(robot.step(actions[-1])[0])
    return {"observations": np.array(observations[:-1]), "actions": np.array(actions)}


def clone(observations, chunks):
    linear, relu = torch.nn.Linear, torch.nn.ReLU()
    layers = linear(3, 64), relu, linear(64, 64), relu, linear(64, CHUNK), torch.nn.Unflatten(1, (CHUNK, 1))
    policy = torch.nn.Sequential(*layers)
    optimizer, updates = torch.optim.Adam(policy.parameters(), 1e-2), 3000
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for batch in torch.randint(len(chunks), (updates, 256)):
        optimizer.zero_grad()
        torch.nn.functional.l1_loss(policy(observations[batch]), chunks[batch]).backward()
        optimizer.step()
        schedule.step()
    return policy.eval()


seed = int(sys.argv[1]) if sys.argv[1:] else 0
torch.manual_seed(seed)
robot = gymnasium.make("Pendulum-v1")
demonstrations = [demonstrate(robot, 1000 * (seed + 1) + episode) for episode in range(300)]

stacks = "filters=mean_std", "actions.standardize={}", "actions.clip={}", f"wrappers.chunk.size={CHUNK}"
pipeline = envfactory.make("env=Pendulum-v1", *stacks).pipeline
pipeline.fit(demonstrations)  # learns the units of the observations and of the actions
episodes = list(pipeline.transform(demonstrations))  # each step now has the chunk of actions that starts there
observations, chunks = (
    torch.tensor(np.concatenate([one[key] for one in episodes])) for key in ("observations", "actions")
)

torch.onnx.export(clone(observations, chunks), (observations[:1],), "policy.onnx", external_data=False, verbose=False)
print("wrote", pipeline.export("robot", "policy.onnx")[-1])
