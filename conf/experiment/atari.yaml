# SB3's Atari recipe with a stack of 4: uint8 (4, 84, 84) and the sign of the reward.
defaults:
  - wrappers: atari
  - connectors: atari
  - rewards: sign

env: ALE/Pong-v5
env_kwargs:
  frameskip: 1
  repeat_action_probability: 0.0
evaluation: {episodes: 3, times: 2}  # whole games are long
