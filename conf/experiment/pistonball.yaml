# Twenty pistons that share a policy, each seeing three gray 84 by 84 frames. Needs the extra multiagent.
defaults:
  - actions: clip

env: butterfly/pistonball-v6
connectors:
  grayscale: {}
  resize: {shape: [84, 84]}
  frame_stack: {size: 3}
evaluation: {episodes: 2, times: 2}  # each step draws the whole scene
