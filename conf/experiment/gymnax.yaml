# gymnax's CartPole in JAX, with standardised observations and scaled rewards. Needs the extra gymnax.
defaults:
  - filters: mean_std
  - rewards: normalize

env: gymnax/CartPole-v1
num_envs: 64
