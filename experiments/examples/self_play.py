"""MaskablePPO learns connect four against earlier copies of itself, and is scored against a random player.

python experiments/examples/self_play.py [overrides]
"""

import copy
import sys
from collections import Counter

from sb3_contrib import MaskablePPO

import envfactory

SWAP_EVERY = 20_480  # steps

base = "self_play", "wrappers.opponent.batched=true", "num_envs=8", "steps=204800", "evaluation.episodes=1000", "seed=0"
config = envfactory.load_config(*base, *sys.argv[1:])
env = envfactory.make(config)
settings = {"n_steps": 256, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-3, "ent_coef": 0.01}
model = MaskablePPO("MultiInputPolicy", envfactory.to_sb3(env), seed=config.seed, device="cpu", **settings)


def report():
    """An evaluation env keeps the config's opponent, which is random."""
    game, results = envfactory.make_eval(env, "num_envs=null"), Counter()
    for _ in range(config.evaluation.episodes):
        seen, over = game.reset()[0], False
        while not over:
            move, _ = model.predict(seen, deterministic=True, action_masks=seen["action_mask"])
            seen, reward, over, _, _ = game.step(move)
        results[reward] += 1
    print(f"after {model.num_timesteps} steps: {results[1]} won, {results[0]} drawn, {results[-1]} lost")


report()
rival = copy.deepcopy(model.policy)
env.call("set_opponent", lambda agent, seen, masks: rival.predict(seen, action_masks=masks)[0])
while model.num_timesteps < config.steps:
    model.learn(min(SWAP_EVERY, config.steps - model.num_timesteps), reset_num_timesteps=False)
    rival.load_state_dict(model.policy.state_dict())
report()
