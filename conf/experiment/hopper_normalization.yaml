# Hopper with a linear policy: what is running normalisation worth?
defaults:
  - filters: mean_std
  - actions: clip
  - learner: ars

env: Hopper-v5
steps: 1000000
rewards:
  scale: {offset: -1}  # without the bonus for staying alive, standing still earns nothing
learner: {directions: 8, top: 4, step_size: 0.01, noise: 0.025}
evaluation: {times: 10}

hydra:
  sweeper:
    params:
      filters: none,mean_std
      seed: 0,1,2
