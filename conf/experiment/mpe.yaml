# Particle worlds: standardised observations, pooled within each group of agents.
defaults:
  - filters: mean_std

env: mpe/simple_spread-v4
