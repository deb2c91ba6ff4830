# DeepMind Control from three 84 by 84 frames: uint8 (9, 84, 84). Needs the extra dmc.
defaults:
  - actions: unsquash

env: dm_control/walker-walk-v0
env_kwargs:
  render_kwargs: {height: 84, width: 84, camera_id: 0}
wrappers:
  frame_skip: {skip: 2}
  pixels: {shape: [84, 84]}  # after the skip, so that only the frames that are seen get rendered
connectors:
  transpose: {axes: [2, 0, 1]}
  frame_stack: {size: 3, axis: 0}
evaluation: {episodes: 2, times: 2}  # rendering is slow
