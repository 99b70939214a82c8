"""Run folders: training into one, resuming it, and using what it holds."""
