"""From directions to trained weights: the optimizer, one step, and the loops around it."""
