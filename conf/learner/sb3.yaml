# Any algorithm of Stable-Baselines3 or sb3-contrib, chosen by learner.algorithm. Needs the extra sb3.
type: sb3
