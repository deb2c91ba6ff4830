# Connect four from either seat, against an opponent that can be swapped. Needs the extra multiagent.
env: classic/connect_four-v3
wrappers:
  opponent: {agent: player_*, policy: random}
connectors:
  flatten: {keys: [observation]}
evaluation: {episodes: 100}
