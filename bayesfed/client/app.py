"""The ClientApp on Flower's runtimes, where a process may live for only one message."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from flwr.app import Context, Message

from bayesfed.client.runtime import SiteRuntime
from bayesfed.client.site import Site, client_app
from bayesfed.errors import UserError
from bayesfed.names import check_site_name, folder_name
from bayesfed.settings import Scalar, parse
from bayesfed.settings.flower_app import CAST
from bayesfed.settings.reading import anchored, read_config
from bayesfed.storage.files import exclusive, read_json
from bayesfed.wire import flower

log = logging.getLogger("bayesfed")

_NOT_OURS = ("partition-id", "num-partitions")


class _Deployed(Site):
    def handle(self, message: Message) -> Message:
        with exclusive(self.folder.path, "site"):
            reply = super().handle(message)
        if self.refused:  # The server may have been told only to look here.
            log.error("site %r: %s", self.name, self.refused)
        return reply


def deployed_site(node_config: Mapping[str, Scalar]) -> Site:
    """The site that a SuperNode's operator described. The run config has no say in it."""
    own = {key: value for key, value in node_config.items() if key not in _NOT_OURS}
    name, state, file = (str(own.pop(key, "")) for key in ("name", "state", "config"))
    if not name:
        raise UserError("""it has no name: start it with --node-config 'name="..." state="..."'""")
    try:
        check_site_name(name)
        if not state:
            raise UserError("it has no state, the site's own folder")
        keys = (read_config(Path(file)) if file else {}) | anchored(own, Path.cwd())
        if (path := parse(keys).data_path) and not Path(path).exists():
            raise UserError("its data.path does not exist")
    except UserError as error:
        raise UserError(f"the node config of site {name!r}: {error}") from None
    return _Deployed(name, SiteRuntime(keys), Path(state).expanduser())


@functools.lru_cache(maxsize=1)
def _cast(out: Path, run_id: int) -> tuple[SiteRuntime, list[str]]:
    """A Ray worker plays many sites for a whole run, and loads their data once."""
    if not (out / CAST).exists():
        raise UserError(f"its machine cannot see {out}, which must be on a shared file system")
    cast = read_json(out / CAST)
    return SiteRuntime(cast["given"], simulation=True), cast["sites"]


def _site_of(context: Context) -> Site:
    if (number := flower.simulated_node(context)) is None:
        return deployed_site(context.node_config)
    out = Path(str(context.run_config["out"]))
    runtime, sites = _cast(out, context.run_id)
    return Site(sites[number], runtime, out / "sites" / folder_name(sites[number]))


app = client_app(_site_of)
