"""Plans and metrics as tables and pictures."""
