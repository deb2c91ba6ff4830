"""Compiles a function of NumPy arrays to machine code. It knows nothing about reinforcement learning.

Read it in this order:

1. `tracer` and `functions` run the function once on stand-ins for its arrays, which note each operation in a `graph`.
2. `fusing` decides which values are kept in memory. The loops that fill those work out the others on the way.
3. `loops` writes such a loop as LLVM's assembly text, and `scalars` has the text for one operation on one number.
4. `program` lists the calls that check the arguments, run the loops and build the result.
5. `machine` has LLVM turn the text into code, and makes such a list callable from Python.

`compiled` is the way in. It keeps a function's programs.

A program is for fixed shapes and dtypes, so all but a `take`'s addresses are known to be in bounds before it runs.
"""

from envfactory.compiler.compiled import Compiled, Programs, no_program
from envfactory.compiler.functions import xp
from envfactory.compiler.graph import Untraceable
from envfactory.compiler.tracer import Traced, call_python, require
from envfactory.compiler.trees import Program

__all__ = ["Compiled", "Program", "Programs", "Traced", "Untraceable", "call_python", "no_program", "require", "xp"]
