# MiniGrid's 7 by 7 view and the agent's direction, as one vector.
env: MiniGrid-Empty-5x5-v0
connectors:
  select: {drop: [mission]}
  flatten: {}
