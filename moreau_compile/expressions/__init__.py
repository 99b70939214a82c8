"""Arithmetic written in a spec: parsed, checked and interpreted, never passed to `eval`."""
