# Stable-Baselines3's PPO. Needs the extra sb3.
type: ppo
