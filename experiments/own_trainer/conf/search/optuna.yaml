# @package _global_
# python train.py -m +search=optuna
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    sampler: {seed: 0}
    params:
      envfactory/filters: none,mean_std
      envfactory.rewards.normalize.clip: choice(1,10)
      ppo.learning_rate: tag(log,interval(1e-4,1e-2))
