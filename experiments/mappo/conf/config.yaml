defaults:
  - envfactory: mpe   # simple_spread, with standardised observations
  - _self_

seed: 0

envfactory:
  num_envs: 16
  agent_layout: stacked
  autoreset: same_step
  seed: ${seed}
  record: true   # for `envfactory report`
  connectors:
    flatten: {}
  filters:
    agent_id: {}   # so that one policy can give each agent a role
  state_filters:
    mean_std: {}
    flatten: {}
  rewards:
    team: {reduce: mean, absent: true}
    normalize: {gamma: "${mappo.gamma}"}
  actions:
    clip: {}

mappo:
  total_steps: 60000
  rollout_steps: 50
  epochs: 8
  minibatches: 2
  width: 64
  learning_rate: 2e-3
  gamma: 0.9
  gae_lambda: 0.9
  clip: 0.2
  entropy_weight: 0.01
  max_grad_norm: 0.5
  evaluate_every: 25   # rollouts
  evaluation_games: 100
  evaluation_steps: 1000   # the most in one game
