"""Imports one release of bayesfed once, and forks a process for each line of its input.

It uses only what every release has. When its input ends, so do the processes that it started.
"""

import contextlib
import gc
import hashlib
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

from flwr.clientapp import ClientApp

import bayesfed
import bayesfed.cli


def parsed(message):
    """Each document as a value, and each array as its type, shape and digest."""
    if message.has_error():
        return {"error": message.error.reason}
    found = {"type": message.metadata.message_type}
    for name, record in message.content.config_records.items():
        found[name] = {k: json.loads(v) if k == "json" else v for k, v in record.items()}
    for name, record in message.content.array_records.items():
        found[name] = {
            key: [a.dtype, list(a.shape), a.stype, hashlib.sha256(a.data).hexdigest()]
            for key, a in record.items()
        }
    assert len(found) == 1 + len(message.content)
    return found


def listen_in(file):
    """Write down each message that reaches the site's ClientApp."""
    answer = ClientApp.__call__

    def noted(app, message, context):
        with file.open("a") as stream:
            print(json.dumps(parsed(message)), file=stream)
        return answer(app, message, context)

    ClientApp.__call__ = noted


def work(log, cwd, words, program, path):
    log, code = Path(log), 0
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.chdir(cwd)
    sys.path[:0], sys.argv = path, ["bayesfed", *words]
    listen_in(log.with_suffix(".heard"))
    try:
        exec(program, {"__name__": "__main__"}) if program else bayesfed.cli.main()
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    log.with_suffix(".partial").write_text(str(code))
    log.with_suffix(".partial").replace(log.with_suffix(".code"))


if __name__ == "__main__":
    assert Path(bayesfed.__file__).is_relative_to(os.environ["PYTHONPATH"])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(sys.stdout):
        keys = {"rounds": 1, "data.rows": 80, "model.hidden": "2", "personalize": "none"}
        bayesfed.run(keys | {"workers": 1, "threads": 1, "device": "cpu"}, folder)
    for late in ("torch._dynamo", "pandas", "bayesfed.cli.display", "bayesfed.client.process"):
        importlib.import_module(late)
    gc.freeze()  # Else each process's first collection copies all of this one's pages.
    for line in sys.stdin:
        multiprocessing.get_context("fork").Process(target=work, kwargs=json.loads(line)).start()
    for child in multiprocessing.active_children():
        child.kill()
