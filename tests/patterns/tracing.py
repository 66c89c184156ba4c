"""Small functions as the normalised graphs that matchers read."""

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from mixpass.compiler.builder import add_input
from mixpass.compiler.canonical.normalize import normalize
from mixpass.patterns.graph import op_name, shape
from mixpass.patterns.trials import Trials

WIDTH = 8


class Traced:
    """`function(x)` for tokens x [1, T, WIDTH]."""

    def __init__(self, function):
        mode = FakeTensorMode(shape_env=ShapeEnv())
        sizes = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.STATIC, DimDynamic.DYNAMIC, DimDynamic.STATIC])
        x = mode.from_tensor(torch.empty(1, 100_003, WIDTH), symbolic_context=sizes)
        with mode, enable_python_dispatcher():
            self.graph = make_fx(lambda x: function(x))(x).graph
        self.graph.find_nodes(op="placeholder")[0].meta["varies"] = True
        self.length = x.shape[1].node.expr
        add_input(self.graph, "length", ("step", "length"), x.shape[1])
        normalize(self.graph)
        (self.result,) = self.graph.output_node().all_input_nodes
        self.trials = Trials(self.length)

    def show(self, node):
        return f"{op_name(node)}{[sympy.sympify(n).subs(self.length, sympy.Symbol('T')) for n in shape(node)]}"
