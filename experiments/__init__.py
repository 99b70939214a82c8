"""Comparisons of rules and optimizers. Run `python -m experiments --help` from the repository's root."""
