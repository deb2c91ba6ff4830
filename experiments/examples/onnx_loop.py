"""A control loop that needs only onnxruntime and NumPy. A Gymnasium env stands in for the robot.

python onnx_loop.py robot/controller.onnx [ENV, by default CartPole-v1]
"""

import sys

import numpy as np
import onnxruntime

DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


class Controller:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.outputs = [one.name for one in self.session.get_outputs()]
        # Zeros start the state, since it is ignored where `first` is true.
        self.inputs = {
            one.name: np.zeros((1, *one.shape[1:]), DTYPES.get(one.type, one.type[len("tensor(") : -1]))
            for one in self.session.get_inputs()
        }

    def __call__(self, observation, first, last_reward=0.0):
        for name, value in {"observation": observation, "first": first, "last_reward": last_reward}.items():
            if name in self.inputs:  # a graph leaves out what it has no use for
                self.inputs[name][0] = value
        results = dict(zip(self.outputs, self.session.run(None, self.inputs), strict=True))
        self.inputs |= {name.removeprefix("next_"): results[name] for name in results if name.startswith("next_state.")}
        # Where a sensor or the policy gave a NaN, the action is the last good one. A robot would count such steps.
        self.valid = "valid" not in results or results["valid"][0]
        return results["action"][0]


if __name__ == "__main__":
    import gymnasium

    controller, robot, returns = Controller(sys.argv[1]), gymnasium.make((*sys.argv, "CartPole-v1")[2]), []
    for seed in range(20):
        observation, first, reward, over = robot.reset(seed=seed)[0], True, 0.0, False
        returns.append(0.0)
        while not over:
            # A controller that was trained with `wrappers.chunk` gives several actions, to be played in turn.
            actions = controller(observation, first, reward).reshape(-1, *robot.action_space.shape)
            first, reward = False, 0.0
            for action in actions:
                observation, earned, ended, out_of_time, _ = robot.step(action)
                reward, over = reward + earned, ended or out_of_time
                if over:
                    break
            returns[-1] += reward
    print(f"returns in 20 episodes: least {min(returns):.1f}, mean {np.mean(returns):.1f}")
