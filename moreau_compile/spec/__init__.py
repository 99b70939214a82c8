"""Text to graph and back: positions, overrides, blocks and the schema."""
