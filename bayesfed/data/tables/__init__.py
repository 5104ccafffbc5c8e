"""Tables: from the files that sites hold to the matrices that a model takes.

A site reads its file and describes its training rows. The server agrees one schema from all the
descriptions, and each site encodes with it::

    table = screen(read_table(path, options), options)
    description = describe(table, options, training_rows)
    schema = agree({"a": description, ...}, options)
    x = schema.encode(conceal(table, options, training_rows))
    y = schema.encode_target(table)

Do not skip `conceal`: a category that is common elsewhere has a feature of its own, and a model
update would expose this site's only patient in it.
"""

from bayesfed.data.tables.agreement import agree
from bayesfed.data.tables.check import check
from bayesfed.data.tables.description import TableDescription, conceal, describe, disclosure
from bayesfed.data.tables.dictionary import dictionary_contents
from bayesfed.data.tables.inputs import InputBatch, read_inputs, read_numbers
from bayesfed.data.tables.options import TableOptions
from bayesfed.data.tables.schema import Feature, TableSchema
from bayesfed.data.tables.screening import screen
from bayesfed.data.tables.table import (
    Table,
    read_sites,
    read_table,
    sites_from_frame,
    strata,
    table_from_frame,
)
from bayesfed.data.tables.text import csv_text

__all__ = [
    "Feature",
    "InputBatch",
    "Table",
    "TableDescription",
    "TableOptions",
    "TableSchema",
    "agree",
    "check",
    "conceal",
    "csv_text",
    "describe",
    "dictionary_contents",
    "disclosure",
    "read_inputs",
    "read_numbers",
    "read_sites",
    "read_table",
    "screen",
    "sites_from_frame",
    "strata",
    "table_from_frame",
]
