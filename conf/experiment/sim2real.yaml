# Hopper with random masses, sensor noise, random delays and smoothed actions. Needs the extra mujoco.
defaults:
  - filters: mean_std

env: Hopper-v5
wrappers:
  randomize:
    relative: true
    attributes: {model.body_mass: [0.7, 1.3]}
connectors:
  noise: {std: [0.01, 0.01, 0.01, 0.01, 0.01, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1]}  # five positions, then six velocities
  delay: {steps: 0, max_steps: 3, padding: reset, when: training}
actions:
  clip: {}
  smooth: {rate: 0.5}
