# VMAS's agents balance a package together, in torch. Needs the extra vmas.
defaults:
  - filters: mean_std
  - actions: clip

env: vmas/balance
num_envs: 64
wrappers:
  time_limit: {steps: 100}  # its games have no limit of their own
