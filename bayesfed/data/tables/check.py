"""The check of one site's table at the opening."""

from numpy.typing import ArrayLike

from bayesfed.data.tables.options import TableOptions
from bayesfed.data.tables.table import Table
from bayesfed.diagnostic import Diagnostic


def check(table: Table, options: TableOptions, rows: ArrayLike) -> list[Diagnostic]:
    """All that the reader did to the table, and all that looks wrong in it."""
    return list(table.diagnostics)
