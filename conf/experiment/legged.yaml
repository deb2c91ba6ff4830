# Ant as a robot: an actor with a history of noisy sensors, and a critic with the exact state. Needs the extra mujoco.
env: Ant-v5
env_kwargs: {include_cfrc_ext_in_observation: false}
connectors:
  views: {names: [actor, critic]}
  take:  # a robot can't sense its height (0) or its linear velocity (13 to 15)
    keys: [actor]
    indices: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26]
  noise:
    keys: [actor]
    uniform: [
      0.02, 0.02, 0.02, 0.02,                          # the torso's orientation
      0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01,  # the joints' angles
      0.2, 0.2, 0.2,                                   # the torso's angular velocity
      0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5,          # the joints' velocities
    ]
  delay: {keys: [actor], steps: 0, max_steps: 1, padding: reset, when: training}
  previous: {keys: [actor, critic], reward: false}
  frame_stack: {keys: [actor], size: 3, axis: 0}
filters:
  mean_std: {std_offset: 0.01, epsilon: 0, clip: null}
actions:
  clip: {}
  take: {indices: [6, 7, 0, 1, 2, 3, 4, 5]}  # the policy acts in the joints' order, and Ant's motors begin with leg 4
