# CleanRL's MuJoCo recipe: normalised observations and rewards, clipped actions.
defaults:
  - connectors: flat
  - filters: mean_std
  - rewards: normalize
  - actions: clip

env: HalfCheetah-v5
filters:
  mean_std: {prior_count: 1e-4}  # as Gymnasium's wrapper starts
