defaults:
  - envfactory: mujoco                      # normalised observations and rewards, clipped actions
  - _self_
  - override envfactory/rewards: discounted # an option of this app's own, in conf/envfactory/rewards/

seed: 0

envfactory:
  env: Pendulum-v1
  num_envs: 16
  seed: ${seed}
  record: true   # for `envfactory report`

ppo:
  total_steps: 41000
  rollout_steps: 128
  epochs: 10
  minibatches: 4
  learning_rate: 2e-3
  gamma: 0.9
  gae_lambda: 0.95
  clip: 0.2
  value_weight: 0.5
  max_grad_norm: 0.5
  evaluate_every: 5   # rollouts
