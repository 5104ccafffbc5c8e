"""Write docs/settings.md from the code; with --check, fail if it is out of date."""

import sys
from pathlib import Path

from bayesfed.settings.reading import built_in_keys

PAGE = Path(__file__).with_name("settings.md")
HEAD = """\
# Settings

<!-- Written by docs/generate.py from the keys that the code declares. -->

One set of keys serves the TOML file, the command line, `bayesfed.run` and `flwr run -c`. Values are
scalars, so a list is text: `model.hidden=200,100`. The command line wins over the file, and a
file's relative paths start at its own folder. `auto` is derived when the run opens, by
[these rules](methods.md#derived-defaults); the run's `config.toml` holds the values used.

Each key belongs to one of three parties:

- **server**: it tells the sites, and the value is frozen when the run opens. Where the value is
  a path, a factory or a hub name, the server never sends it, and each site gives its own.
- **site**: each site sets it for itself. It shapes the data, so it is frozen too.
- **process**: each process sets it for itself, and it may change when a run is resumed.

| Key | Default | Party | Meaning |
|---|---|---|---|
"""


def page() -> str:
    lines = []
    for name, key in built_in_keys().items():
        default = str(key.default).lower() if isinstance(key.default, bool) else key.default
        listed = ", ".join(f"`{choice}`" for choice in key.choices)
        meaning = f"{key.text} One of {listed}." if listed else key.text
        shown = "" if default == "" else f"`{default}`"
        lines.append(f"| `{name}` | {shown} | {key.owner} | {meaning} |\n")
    return HEAD + "".join(lines)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit(f"{PAGE} is out of date: run python docs/generate.py")
