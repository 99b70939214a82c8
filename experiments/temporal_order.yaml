# Every method clips its directions at norm 1 and gives them to Adam. Each has 4 runs of tuning.
order-120: &contest
  spec: experiments/specs/temporal_order.yaml
  rank: validation_accuracy
  methods:
    Adam:
      tune:
        optimizer.learning_rate: [3e-5, 1e-4, 3e-4, 1e-3]
    ibp on the cell's weights:
      set: {nodes.memory.body.cell.rules.weights: ibp}
      tune:
        optimizer.learning_rate: [1e-4, 3e-4]
        nodes.memory.body.cell.rules.weights.damping: [0.1, 1]
    target propagation:
      set:
        nodes.memory.body.squash.op: identity
        nodes.memory.body.cell.activation: tanh
        nodes.memory.body.cell.rules.states: {rule: ibp, solver: factored, renormalize: true}
      tune:
        optimizer.learning_rate: [1e-4, 3e-4]
        nodes.memory.body.cell.rules.states.damping: [0.1, 3]

order-240:
  <<: *contest
  set: {data.length: 240, train.steps: 2000}

order-240-continued:
  <<: *contest
  set: {data.length: 240, train.steps: 1500}
  after: order-120
