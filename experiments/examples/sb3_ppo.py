"""Stable-Baselines3's PPO on Pendulum, evaluated as it trains, then deployed from two files.

python experiments/examples/sb3_ppo.py [overrides]
"""

import sys

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback

import envfactory

base = "env=Pendulum-v1", "filters=mean_std", "num_envs=4", "steps=100000", "seed=0"
config = envfactory.load_config(*base, *sys.argv[1:])
env = envfactory.make(config)
evaluation = EvalCallback(envfactory.to_sb3(envfactory.make_eval(env)), eval_freq=5000)
settings = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
model = PPO("MlpPolicy", envfactory.to_sb3(env), seed=config.seed, **settings)
model.learn(config.steps, evaluation)
model.save("model.zip")
env.pipeline.save("pipeline.safetensors")

# Deployment: a bare env stands for the robot.
model, pipeline, robot = PPO.load("model.zip"), envfactory.Pipeline.load("pipeline.safetensors"), gym.make(config.env)
observation, total, over = pipeline.reset(robot.reset(seed=0)[0]), 0.0, False
while not over:
    raw, reward, terminated, truncated, _ = robot.step(
        pipeline.action(model.predict(observation, deterministic=True)[0])
    )
    observation, _ = pipeline.step(raw)
    total, over = total + reward, terminated or truncated
print(f"return when deployed: {total:.0f}")
