# CartPole with its velocities hidden: how many stacked frames does a linear policy need?
defaults:
  - filters: mean_std
  - learner: ars

env: CartPole-v1
num_envs: 32
backend: native
steps: 200000
connectors:
  take: {indices: [0, 2]}  # the cart's position and the pole's angle
  frame_stack: {size: 4}
evaluation: {episodes: 20, times: 10}

hydra:
  sweeper:
    params:
      connectors.frame_stack.size: 1,2,4
      seed: range(5)
