# The sticky-action protocol: all 18 actions, no no-ops and no episodic life.
defaults:
  - wrappers: max_and_skip
  - connectors: atari
  - rewards: sign

env: ALE/Pong-v5
env_kwargs:
  frameskip: 1
  repeat_action_probability: 0.25  # at every emulator frame
  full_action_space: true
  max_num_frames_per_episode: 108000
evaluation: {episodes: 3, times: 2}  # whole games are long
