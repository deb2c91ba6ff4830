"""A control loop that needs only onnxruntime and NumPy. Gymnasium's CartPole stands in for the robot.

python onnx_loop.py robot/controller.onnx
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
        # Where a sensor or the policy gave a NaN, `valid` is false, and the action is the last good one.
        action, self.valid = results.pop("action")[0], results.pop("valid")[0]
        self.inputs |= {name.removeprefix("next_"): value for name, value in results.items()}
        return action


if __name__ == "__main__":
    import gymnasium

    controller, robot, lengths = Controller(sys.argv[1]), gymnasium.make("CartPole-v1"), []
    for seed in range(20):
        observation, steps, over = robot.reset(seed=seed)[0], 0, False
        while not over:
            observation, _, fell, out_of_time, _ = robot.step(controller(observation, first=steps == 0))
            steps, over = steps + 1, fell or out_of_time
        lengths.append(steps)
    print(f"mean steps in 20 episodes: {np.mean(lengths):.1f}")
