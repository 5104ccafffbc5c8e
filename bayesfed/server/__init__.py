"""The round loop, checkpoints and the grids."""
