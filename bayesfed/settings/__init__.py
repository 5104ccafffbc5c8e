"""One validated set of keys for the TOML file, the command line and Flower's run config."""

from bayesfed.settings.keys import KEYS, Scalar, Settings
from bayesfed.settings.reading import gather, parse

__all__ = ["KEYS", "Scalar", "Settings", "gather", "parse"]
