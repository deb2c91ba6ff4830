# DeepMind Control from its state, with each action repeated twice. Needs the extra dmc.
defaults:
  - connectors: flat
  - filters: mean_std
  - actions: unsquash

env: dm_control/walker-walk-v0
wrappers:
  frame_skip: {skip: 2}
