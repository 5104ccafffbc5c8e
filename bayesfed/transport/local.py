"""The `local` engine: a Flower grid whose nodes are served by this process, or by a few workers."""

from __future__ import annotations

import multiprocessing
import os
import queue
import signal
import socket
import struct
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from flwr.app import Error, Message, Metadata, RecordDict

from bayesfed.client.runtime import SiteRuntime, cores, thread_count
from bayesfed.client.site import Site, handler
from bayesfed.errors import RunError
from bayesfed.models.network import choose_device
from bayesfed.names import folder_name
from bayesfed.server.opening import RunContext
from bayesfed.settings import Scalar
from bayesfed.transport.base import FIRST_NODE_ID, Transport
from bayesfed.wire import codec, flower

_HEAD = struct.Struct("<QQQ32p")
"""Between server and worker: a node, the sizes of a body and of its manifest, and its type."""


class _Host:
    """Any site of the run. A site's state is on disk, so every worker can be every site."""

    def __init__(self, runtime: SiteRuntime, folder: Path, sites: list[str]) -> None:
        self._runtime, self._folder, self._sites = runtime, folder, sites
        self._handlers: dict[int, Callable[[Message], Message]] = {}

    def answer(self, message: Message) -> Message:
        if (node := message.metadata.dst_node_id) not in self._handlers:
            name = self._sites[node - FIRST_NODE_ID]
            folder = self._folder / "sites" / folder_name(name)
            self._handlers[node] = handler(Site(name, self._runtime, folder))
        return self._handlers[node](message)


class LocalGrid(Transport):
    """Forked workers share the data that this process has loaded. Others read it for themselves."""

    def __init__(self, context: RunContext) -> None:
        super().__init__()
        assert context.sites is not None
        self._sites, settings = context.sites, context.settings
        on_cpu = choose_device(settings.device).type == "cpu"
        busy = 1 if settings.method == "pooled" else len(self._sites)
        workers = min(
            busy, settings.workers or (cores() // (settings.threads or 1) if on_cpu else 1)
        )
        workers = max(1, workers)
        context.runtime.own["workers"] = workers
        self.window = 2 * workers
        self._host = _Host(context.runtime, context.folder, self._sites)
        self._jobs: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._ready: deque[Message] = deque()
        self._wanted: set[str] = set()
        self._processes: list[multiprocessing.process.BaseProcess] = []
        if workers > 1:
            # OpenMP's threads and a CUDA context do not survive a fork.
            alone = thread_count(settings.model_copy(update={"workers": workers})) == 1
            self._start(workers, context, fork=on_cpu and alone and sys.platform == "linux")

    def _start(self, workers: int, context: RunContext, fork: bool) -> None:
        starter = (
            multiprocessing.get_starter("fork") if fork else multiprocessing.get_context("spawn")
        )
        pipes = []
        for _ in range(workers):
            ours, theirs = socket.socketpair()
            runtime = context.runtime if fork else context.runtime.own
            arguments = (theirs, runtime, context.folder, self._sites)
            self._processes.append(starter.Process(target=_work, args=arguments, daemon=True))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This process .* is multi-threaded")
                self._processes[-1].start()
            theirs.close()
            pipes.append(ours)
        for pipe in pipes:
            threading.Thread(target=self._feed, args=(pipe,), daemon=True).start()

    def _feed(self, pipe: socket.socket) -> None:
        pipe.setblocking(True)  # whatever the process's default timeout
        try:
            with pipe:
                for message in iter(self._jobs.get, None):
                    asked = message.metadata
                    if asked.message_id not in self._wanted:
                        continue
                    _send(pipe, message)
                    del message
                    self._done.put(flower.reply(asked, _receive(pipe)[1]))
        except (EOFError, OSError):
            self._done.put(None)

    def get_node_ids(self) -> list[int]:
        return list(range(FIRST_NODE_ID, FIRST_NODE_ID + len(self._sites)))

    def site_name(self, node_id: int) -> str:
        return self._sites[node_id - FIRST_NODE_ID]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(flower.stamp(message))
            self._wanted.add(ids[-1])
            self._jobs.put(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        ids = set(message_ids)
        for _ in range(len(self._ready)):
            asked = self._ready[0].metadata.reply_to_message_id
            if asked not in self._wanted:
                self._ready.popleft()
            elif asked in ids:
                self._wanted.remove(asked)
                yield self._ready.popleft()
            else:
                self._ready.rotate(-1)

    def wait(self, timeout: float) -> None:
        """With no workers, this is where a site does its work."""
        try:
            if self._processes:
                reply = self._done.get(timeout=timeout)
            else:
                message = self._jobs.get(timeout=timeout)
                if message is None or message.metadata.message_id not in self._wanted:
                    return
                reply = self._host.answer(message)
        except queue.Empty:
            return
        if reply is None:
            raise RunError(
                "a worker process died, perhaps for want of memory: continue with --resume and"
                " fewer `workers`. A script must call bayesfed.run only if __name__ == '__main__'"
            )
        self._ready.append(reply)

    def cancel(self, message_ids: Iterable[str]) -> None:
        self._wanted.difference_update(message_ids)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            self._jobs.put(None)
        for process in self._processes:
            process.join()
        self._processes = []


def _send(pipe: socket.socket, message: Message) -> None:
    body, about = codec.pack(message), message.metadata
    head = _HEAD.pack(about.dst_node_id, body.size, body.manifest_size, about.message_type.encode())
    pipe.sendall(b"".join([head, *body.pieces]))


def _receive(pipe: socket.socket) -> tuple[Metadata, RecordDict | Error]:
    node, size, manifest_size, kind = _HEAD.unpack(_exactly(pipe, _HEAD.size))
    about = flower.instruction(RecordDict(), node, kind.decode()).metadata
    return about, codec.unpack(_exactly(pipe, size), manifest_size)


def _exactly(pipe: socket.socket, size: int) -> memoryview:
    """In one call as a rule, so that a worker never waits for the server's interpreter lock."""
    rest = whole = np.empty(size, np.uint8).data
    while len(rest):
        if not (count := pipe.recv_into(rest, len(rest), socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return whole


def _work(
    pipe: socket.socket, runtime: SiteRuntime | Mapping[str, Scalar], folder: Path, sites: list[str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    pipe.setblocking(True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    host = _Host(
        runtime if isinstance(runtime, SiteRuntime) else SiteRuntime(runtime, True), folder, sites
    )
    try:
        while True:
            about, content = _receive(pipe)
            assert isinstance(content, RecordDict)
            _send(
                pipe,
                host.answer(flower.instruction(content, about.dst_node_id, about.message_type)),
            )
    except (EOFError, OSError):
        return


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
