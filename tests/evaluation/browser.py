"""Headless Chromium, driven over a pipe by the DevTools protocol. It can resolve no address."""

import itertools
import json
import shutil
import subprocess
import threading

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
_FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
)
_PATIENCE = 300


class Browser:
    def __init__(self, profile):
        pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*pipes, CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._watchdog = threading.Timer(_PATIENCE, self._process.kill)
        self._watchdog.start()
        self._ids, self._unread, self._session, self._events = itertools.count(1), b"", {}, []

    def __enter__(self):
        target = self.ask("Target.createTarget", url="about:blank")
        self._session = self.ask("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.ask(f"{domain}.enable")
        return self

    def __exit__(self, *_):
        with self._process:  # Chromium ends when its pipe closes.
            pass
        self._watchdog.cancel()

    def _next(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        self._events.append(json.loads(text))
        return self._events[-1]

    def ask(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._next()).get("id") != request["id"]:
            pass
        return reply["result"]

    def evaluate(self, script):
        return self.ask("Runtime.evaluate", expression=script, returnByValue=True)["result"][
            "value"
        ]

    def _told(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def open(self, file, width=1040):
        """Load a page, and return what else it requested and what it wrote to the console."""
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.ask("Emulation.setDeviceMetricsOverride", **screen)
        self._events.clear()
        self.ask("Page.navigate", url=file.as_uri())
        while not self._told("Page.loadEventFired"):
            self._next()
        self.evaluate("document.body.offsetHeight")
        urls = [sent["request"]["url"] for sent in self._told("Network.requestWillBeSent")]
        console = self._told(
            "Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"
        )
        return [url for url in urls if url not in (file.as_uri(), "data:,")], console
