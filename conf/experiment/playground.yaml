# MuJoCo Playground's cart-pole in JAX, with standardised observations. Needs the extra playground.
defaults:
  - filters: mean_std
  - actions: clip

env: playground/CartpoleBalance
num_envs: 64
