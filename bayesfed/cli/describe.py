"""`describe`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from bayesfed.errors import UserError


def describe(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="One site's table.")],
    keys: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="What you know already, such as data.categorical or data.delimiter.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new file, else standard output.")] = None,
) -> None:
    """Draft a data dictionary from a table, and list its doubts."""
    from bayesfed.data.schema import table_options
    from bayesfed.data.tables.draft import draft
    from bayesfed.settings import gather, parse
    from bayesfed.storage.files import write_text

    if out is not None and out.exists():
        raise UserError(
            f"{out} exists already, and may hold your corrections: choose another --out"
        )
    if out is not None and out.suffix.lower() == ".toml":
        raise UserError(f"--out {out}: a dictionary is written as JSON, so name it .json")
    given = gather(keys or []) | {"data.dictionary": "", "data.mapping": ""}
    schema, found = draft(file, table_options(parse(given)))
    if out is None:
        print(json.dumps(schema, indent=2))
    else:
        write_text(out, json.dumps(schema, indent=2, ensure_ascii=False) + "\n")
    for diagnostic in found:
        print(f"warning: {diagnostic.in_full()}", file=sys.stderr)
    doubts = [(field["name"], d) for field in schema["fields"] for d in field.get("doubts", ())]
    for name, doubt in doubts:
        print(f"doubt: {name!r}: {doubt}", file=sys.stderr)
    print(
        f"Drafted {len(schema['fields'])} fields; doubts: {len(doubts)}. Settle them, and add each "
        "amount's bounds and any categories that only other sites have.",
        file=sys.stderr,
    )
