# simple_tag as one joint env of entities, split back into agents.
defaults:
  - filters: mean_std

env: envfactory.envs.tag_entities:TagEntities
wrappers:
  split_observations: {own: [agents], pairwise: [in_range_mask]}
  select_keys: {own: [agents], other: [agents, landmarks, in_range_mask]}
  split_actions: {}
  to_agents: {}
