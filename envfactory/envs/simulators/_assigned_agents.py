"""`Assigned` for PettingZoo's envs. Imported on demand, since PettingZoo is optional."""

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from envfactory.envs.simulators.assigned import Assigned


class AssignedParallelEnv(Assigned, BaseParallelWrapper):
    pass


class AssignedTurnBasedEnv(Assigned, BaseWrapper):
    pass
