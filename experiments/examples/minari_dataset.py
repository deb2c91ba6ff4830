"""Record Hopper with Minari, fit a pipeline to the dataset, and read it as the policy would see it.

python experiments/examples/minari_dataset.py
"""

import os
import tempfile

import gymnasium as gym
import minari

import envfactory

with tempfile.TemporaryDirectory() as os.environ["MINARI_DATASETS_PATH"]:
    collector = minari.DataCollector(gym.make("Hopper-v5"))
    collector.action_space.seed(0)
    for seed in range(10):
        collector.reset(seed=seed)
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    dataset = collector.create_dataset("hopper/random-v0")

    config = envfactory.load_config("mujoco", "connectors.frame_stack.size=3")
    pipeline = envfactory.Pipeline.from_config(config, dataset.observation_space, dataset.action_space)
    pipeline.fit(dataset)
    for episode in pipeline.transform(dataset):
        print(f"episode {episode['id']}: observations {episode['observations'].shape}")

# An env made with restore=pipeline.safetensors frozen=true now shows the same numbers.
pipeline.save("pipeline.safetensors")
