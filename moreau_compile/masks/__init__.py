"""Which entries of each axis of a value are padding, and how that follows the value through array operations."""
