# Rewards scaled by the deviation of the return, under the discount that PPO itself uses.
normalize:
  gamma: ${ppo.gamma}
