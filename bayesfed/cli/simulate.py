"""`simulate`."""

import sys
from functools import partial
from typing import Annotated

import typer

from bayesfed.cli.training import Keys, Out, Resume


def simulate(
    out: Out,
    keys: Keys = None,
    resume: Resume = False,
    federation_config: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For `flwr run`: client-resources-num-gpus=0.5."),
    ] = None,
) -> None:
    """Run a federation in Flower's Ray simulation, with one node a site."""
    from bayesfed.cli.display import progress, show_summary
    from bayesfed.settings import gather

    given = gather(keys or [])
    with progress():
        from bayesfed.engines import simulation

        show = partial(print, end="", file=sys.stderr, flush=True)
        simulation.simulate(given, out, resume, federation_config or [], show)
    show_summary(out)
