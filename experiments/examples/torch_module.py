"""A policy and its pipeline as one nn.Module, which torch.export then turns into a program with no envfactory in it."""

import torch

import envfactory


class Controller(torch.nn.Module):
    """From raw observations to the env's actions. The caller keeps the state."""

    def __init__(self, pipeline, policy):
        super().__init__()
        self.f, self.policy = pipeline.functional(), policy

    def forward(self, state, observation, first):
        state, seen, _ = self.f.observe(state, observation, torch.zeros_like(first, dtype=torch.float32), first)
        return self.f.act(state, self.policy(seen))


env = envfactory.make("env=Pendulum-v1", "connectors.frame_stack.size=2", "filters=mean_std", "actions=unsquash")
env.reset()
for _ in range(100):  # your training goes here
    env.step(env.action_space.sample())
policy = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 1), torch.nn.Tanh())

controller = Controller(env.pipeline, policy)
raw, first = torch.tensor([[1.0, 0.0, 0.5]]), torch.tensor([True])
state = controller.f.init(1, like=raw)
program = torch.export.export(controller, (state, raw, first)).module()
state, torque = program(state, raw, first)

env.pipeline.freeze()
live = env.pipeline.action(policy(torch.as_tensor(env.pipeline.reset(raw[0]))[None])[0])
print("the program equals the live pipeline:", torch.allclose(torque[0], torch.as_tensor(live), atol=1e-6))
