"""One validated set of keys for the TOML file, the command line and Flower's run config."""

from bayesfed.settings.keys import Resolved, Settings
from bayesfed.settings.options import Options, Scalar, key
from bayesfed.settings.reading import Given, gather, parse

__all__ = ["Given", "Options", "Resolved", "Scalar", "Settings", "gather", "key", "parse"]
