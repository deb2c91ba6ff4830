# Hopper trained with sim2real's disturbances and without them. Both are scored under them.
defaults:
  - sim2real
  - rewards: normalize
  - learner: ppo

wrappers:
  randomize: {when: always}
connectors:
  noise: {when: "${wrappers.randomize.when}"}
  delay: {when: "${wrappers.randomize.when}"}
learner:
  kwargs: {n_steps: 256, batch_size: 256, learning_rate: 5e-4}
num_envs: 8
steps: 204800
evaluation: {episodes: 40, times: 1}

hydra:
  sweeper:
    params:
      wrappers.randomize.when: always,evaluation
      seed: 0,1,2,3,4
