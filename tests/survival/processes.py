"""The `bayesfed` command as real processes that start quickly, and can die inside a write."""

import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import sys
from pathlib import Path
from unittest import mock

from tests.wire.rig import PATIENCE

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.survival.warm"])
_FILE_EVENTS = {"open", "os.rename", "os.remove", "os.chmod", "os.mkdir"}


class Command:
    """`bayesfed WORDS`, with its output in the file `log`. Files may not pass `file_bytes`."""

    def __init__(self, log, *words, file_bytes=None):
        self.log, self.words, self._file_bytes = Path(log), list(map(str, words)), file_bytes
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.start()

    def start(self, *more):
        inherited = {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
        with mock.patch.dict(os.environ, inherited):
            multiprocessing.forkserver.ensure_running()
        self._fuse = _CONTEXT.RawValue("i", 0)
        arguments = [*self.words, *more], self.log, self._fuse, self._file_bytes
        self._process = _CONTEXT.Process(target=_main, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def die_at(self, count):
        """SIGKILL comes at the `count`th file operation from now in or below the log's folder."""
        self._fuse.value = count

    def kill(self):
        self._process.kill()
        self._process.join()

    @property
    def code(self):
        return self._process.exitcode

    @property
    def output(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def wait(self, seconds=3 * PATIENCE):
        self._process.join(seconds)
        assert self.code is not None, f"it is still running:\n{self.output}"
        return self.code


class Commands(list):
    """Starts commands whose logs are in `folder`, and kills what is left of them."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, *words, **options):
        self.append(Command(self.folder / f"{len(self)}.log", *words, **options))
        return self[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for command in self:
            command.kill()


def _main(words, log, fuse, file_bytes):
    from bayesfed.cli import main

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

    def burn(event, details):
        if fuse.value and event in _FILE_EVENTS and str(details[0]).startswith(str(log.parent)):
            fuse.value -= 1
            if not fuse.value:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(burn)
    sys.argv = ["bayesfed", *words]
    main()
