# FastTD3's normalisers of observations and rewards, on Humanoid. Needs the extra mujoco.
defaults:
  - connectors: flat
  - actions: unsquash

env: Humanoid-v5
filters:
  mean_std: {std_offset: 0.01, epsilon: 0, clip: null}
rewards:
  normalize: {max_return: 10, epsilon: 0, prior_count: 0, clip: null}
