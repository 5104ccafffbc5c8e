"""The carriers of Flower messages."""
