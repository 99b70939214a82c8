"""The back-propagation rules: their settings, their subproblems and their closed forms."""

from moreau_compile.rules.base import RULES, Block, Rule
from moreau_compile.rules.builtin import GBP, IBP, MBP, IterativeRule

__all__ = ["GBP", "IBP", "MBP", "RULES", "Block", "IterativeRule", "Rule"]
