"""`report`."""

from pathlib import Path
from typing import Annotated

import typer

from bayesfed.errors import UserError


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Folders of runs, of sites or of a comparison."),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write this one page, and no other.")
    ] = None,
) -> None:
    """Draw each folder's report.html again and, given several, a page that compares them."""
    if out is not None and (out.is_dir() or out.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"--out {out} must name an .html file")
    from bayesfed.inference.saved import REPORT, SUMMARY
    from bayesfed.report import write_report
    from bayesfed.report.comparison import write_comparison
    from bayesfed.report.entries import grouped
    from bayesfed.report.results import Results, reading

    def runs_in(folder: Path) -> list[Path]:
        inside = sorted(file.parent for file in folder.glob(f"*/seed-*/{SUMMARY}"))
        return [folder] if (folder / SUMMARY).exists() or not inside else inside

    found = {run.resolve(): run for folder in folders for run in runs_in(folder)}
    runs = []
    for folder in found.values():
        with reading(folder):
            runs.append(Results.of(folder))
    if len(runs) == 1 or out is None:
        for run in runs:
            print(write_report(run.folder, out))
    if len(runs) > 1:
        whole = len(folders) == 1
        with reading(", ".join(map(str, folders))):
            page = out or (folders[0] / REPORT if whole else Path("comparison.html"))
            print(write_comparison(grouped(runs), page))
