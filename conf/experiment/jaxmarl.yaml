# JaxMARL's particle world in JAX, with standardised observations and global state. Needs the extra jaxmarl.
defaults:
  - filters: mean_std
  - state_filters: mean_std

env: jaxmarl/MPE_simple_spread_v3
num_envs: 64
