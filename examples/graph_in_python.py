"""Build a graph with a skip connection in Python, see how its rules are computed, and fit a curve with it."""

import jax
import numpy as np

import moreau_compile as mc

graph = mc.Graph(name="curve", weights=mc.IBP(damping=1e-4), alpha=0.05)
x = graph.input("x", shape=(1,))
y = graph.input("y", shape=(1,))
hidden = graph.add(mc.ops.Dense(features=32, bias_init="normal"), x, name="hidden", weights=mc.IBP(damping=10))
active = graph.add(mc.ops.Tanh(), hidden, states=mc.MBP())
joined = graph.add(mc.ops.Concat(), active, x)
output = graph.add(mc.ops.Dense(features=1), joined, name="output")
graph.objective(mc.ops.SquaredError(), output, target=y)

program = mc.compile(graph)
print(program.explain(batch_size=100))

points = np.linspace(-2, 2, 100)[:, None]
batch = {"x": points, "y": points + np.sin(3 * points)}
solution = program.solve(program.init(jax.random.key(0)), batch, steps=500)
print(f"cost {solution.cost:.1e} after {solution.steps} steps")
