"""`personalize`: change a site's model after the run, or make one for a new site."""

import csv
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from bayesfed.cli.models import Factory, Folder
from bayesfed.errors import UserError


def personalize(
    folder: Folder,
    keys: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG.toml] [KEY=VALUE]...",
            help="Such as projection.lambda=3. With data keys, any personaliser.",
        ),
    ] = None,
    site: Annotated[str | None, typer.Option(help="The site; it need not have taken part.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="NEW", help="Write here, and leave DIR as it is.")
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Only print a CSV of figures along the projection.")
    ] = False,
    factory: Factory = None,
) -> None:
    """Fit the global posterior to one site, with no server. The earlier model is kept."""
    from bayesfed.client.personalize import SavedSite
    from bayesfed.settings import gather

    if sweep and out:
        raise UserError("--sweep writes no model, so leave out --out")
    given = gather([*(keys or []), *([f"model.kind={factory}"] if factory else [])])
    saved = SavedSite(folder, site, given)
    if sweep:
        _print_sweep(saved.sweep())
        return
    done = saved.personalize(out)
    strength = "" if done.result.strength is None else f", strength {done.result.strength:.4g}"
    chosen = done.result.personalizer
    chosen = "the global model" if chosen == "none" else f"the personaliser {chosen}{strength}"
    print(f"Site {saved.site!r} now has {chosen}, in {done.folder}")
    if done.earlier:
        print(f"Its earlier model is in {done.earlier}")
    for note in done.result.notes:
        print(f"warning: {note}", file=sys.stderr)


def _print_sweep(tally: Mapping[str, float]) -> None:
    from bayesfed.personalization.projection import STEPS

    columns = {
        f"{rows}_{title}": (rows, figure)
        for rows in ("own", "common")
        for title, figure in (("accuracy", "correct"), ("nll", "nll"))
        if f"{rows}-{figure}.0" in tally
    }
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["lambda", *columns])
    for step, strength in enumerate(STEPS):
        means = (tally[f"{r}-{f}.{step}"] / tally[f"{r}-rows.{step}"] for r, f in columns.values())
        table.writerow([f"{strength:.4g}", *(f"{mean:.4f}" for mean in means)])
