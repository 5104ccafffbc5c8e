"""Keys that hold Python objects, on their way down a pipe to a process that this one started.

Nothing else is ever pickled: these bytes reach no network and no disk.
"""

import pickle
import sys

import cloudpickle

from bayesfed.errors import UserError
from bayesfed.settings import Given


def pack(own: Given) -> bytes:
    """By value, so that a class from a notebook arrives though no process can import it."""
    try:
        return pickle.dumps((sys.path, cloudpickle.dumps(own)))
    except Exception as error:
        raise UserError(
            f"the objects given to bayesfed.run cannot be copied to another process ({error}):"
            ' give workers=1 on the local engine, or name a factory as "file.py:function"'
        ) from error


def unpack(packed: bytes) -> Given:
    path, own = pickle.loads(packed)
    sys.path += [folder for folder in path if folder not in sys.path]
    return dict(pickle.loads(own))
