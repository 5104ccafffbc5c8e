"""The ways to run a whole federation on one machine."""
