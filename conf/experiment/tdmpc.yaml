# TD-MPC2's DeepMind Control: the raw state in the task's own order, with each action repeated twice. Needs the extra dmc.
defaults:
  - actions: unsquash

env: dm_control/walker-walk-v0
wrappers:
  frame_skip: {skip: 2}
connectors:
  flatten: {key_order: [orientations, height, velocity]}  # the walker's; another domain has other keys
