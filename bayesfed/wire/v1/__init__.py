"""Version 1 of the protocol. `proto/generate.py` writes the other files here."""
