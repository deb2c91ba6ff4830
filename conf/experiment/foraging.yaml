# Level-based foraging: two agents that are paid as a team. Needs the extra foraging.
env: Foraging-8x8-2p-2f-v3
wrappers:
  to_agents: {}
connectors:
  agent_id: {}
rewards:
  team: {reduce: sum}
