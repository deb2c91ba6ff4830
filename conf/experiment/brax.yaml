# Brax's ant in JAX, with the stacks of mujoco. Needs the extra brax.
defaults:
  - filters: mean_std
  - rewards: normalize
  - actions: clip

env: brax/ant
num_envs: 64
