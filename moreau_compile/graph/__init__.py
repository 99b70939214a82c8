"""The graph: declarations of nodes, checked and given shapes in a networkx graph."""
