"""From a graph to functions: unfold it into steps, plan each solve, and run the two passes."""
