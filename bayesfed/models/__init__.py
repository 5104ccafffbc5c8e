"""The built-in models, and any module as a flat vector of weights."""
