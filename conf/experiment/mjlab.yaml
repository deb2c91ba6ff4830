# mjlab's cartpole, with the normaliser that rsl_rl has for legged robots. Train it through to_rsl_rl.
defaults:
  - filters: mean_std

env: mjlab/Mjlab-Cartpole-Balance
num_envs: 64
filters:
  mean_std: {std_offset: 0.01, epsilon: 0}
