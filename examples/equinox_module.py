"""An Equinox module as a node, under a dense layer that takes exact `ibp` steps. It needs `pip install equinox`.

A Flax module goes into `mc.ops.Function` the same way.
"""

import equinox as eqx
import jax
import numpy as np
from sklearn.datasets import make_moons

import moreau_compile as mc

module = eqx.nn.MLP(2, 16, width_size=16, depth=1, final_activation=jax.nn.tanh, key=jax.random.key(0))

graph = mc.Graph(name="moons")
point = graph.input("point", shape=(2,))
label = graph.input("label", dtype=int)
features = graph.add(mc.ops.Function(module), point, name="features")
logits = graph.add(mc.ops.Dense(features=2), features, name="logits", weights=mc.IBP(damping=0.5))
graph.objective(mc.ops.CrossEntropy(), logits, target=label)
program = mc.compile(graph)

points, labels = make_moons(400, noise=0.1, random_state=0)
train = {"point": points[:300], "label": labels[:300]}
weights = program.solve(program.init(jax.random.key(1)), train, steps=300).weights

accuracy = np.mean(program.forward(weights, {"point": points[300:]}).argmax(-1) == labels[300:])
print(f"trained {', '.join(weights['features'])}")
print(f"test accuracy {accuracy:.1%}")
