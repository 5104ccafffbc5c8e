"""The server's half of the opening: one schema from every site's description."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from bayesfed.data.tables.column import GAPS_AMONG_NUMBERS
from bayesfed.data.tables.description import OTHER, ColumnDescription, Moments, TableDescription
from bayesfed.data.tables.dictionary import dictionary_contents
from bayesfed.data.tables.levels import with_declared_levels
from bayesfed.data.tables.options import (
    MAX_CATEGORIES,
    MAX_FEATURES,
    TableOptions,
    name_keys,
    positive_test,
    split,
)
from bayesfed.data.tables.schema import Feature, TableSchema
from bayesfed.data.tables.text import label_key, label_order, listed, name_key, quoted
from bayesfed.diagnostic import Diagnostic
from bayesfed.errors import UserError

BySite = Mapping[str, ColumnDescription]
_PLAINLY_POSITIVE = {"1", "yes", "y", "true", "positive", "pos", "present"}


def agree(
    descriptions: Mapping[str, TableDescription],
    options: TableOptions,
    found: list[Diagnostic] | None = None,
) -> TableSchema:
    """Pool the descriptions in name order. Features follow the first site's column order.

    Numbers are standardised, and categories become centred indicators of unit height. Under an
    N(0, 1) prior a standard deviation of a number and a change of category are then each expected
    to move the output by about one, and a rare category is not blown up by its small deviation.
    """
    if not descriptions:
        raise UserError("No site has described its table.")
    sites = dict(sorted(descriptions.items()))
    rows = sum(site.rows for site in sites.values())
    notes: list[str] = []
    target = _target(sites, options, notes)
    features: list[Feature] = []
    levels: dict[str, list[str]] = {}
    for name, column in _match(sites).items():
        own, categories = _features(name, column, rows, options.standardize, notes)
        features += own
        if own and categories:
            levels[name] = categories
        if len(features) > MAX_FEATURES:
            raise UserError(
                f"The columns up to {quoted(name)} make over {MAX_FEATURES:,} features, which is "
                "the limit. Leave some out with data.drop."
            )
    if not features:
        raise UserError(" ".join(["No column is left to predict from.", *notes[:8]]))
    schema = TableSchema(
        **target,
        features=features,
        levels=levels,
        positive=options.positive,
        missing=options.missing,
        id_column=options.id_column,
        layouts=_layouts(options),
        dictionary=dictionary_contents(options.dictionary),
        notes=notes,
    )
    return with_declared_levels(schema, options)


def _match(sites: Mapping[str, TableDescription]) -> dict[str, BySite]:
    columns: dict[str, dict[str, ColumnDescription]] = {}
    for site, description in sites.items():
        for column in description.columns:
            columns.setdefault(name_key(column.name), {})[site] = column
    matched: dict[str, BySite] = {}
    problems = []
    for column_by_site in columns.values():
        name = next(iter(column_by_site.values())).name
        matched[name] = column_by_site
        lacking = [site for site in sites if site not in column_by_site]
        if lacking and not _unusable(column_by_site):
            problems.append(
                f"Column {quoted(name)} is at {listed(column_by_site, 3)} "
                f"but not at {listed(lacking, 3)}."
            )
    if problems:
        advice = "Rename the column, add it with empty cells, or list it in data.drop."
        raise UserError(" ".join([*problems[:8], advice]))
    return matched


def _unusable(column: BySite) -> list[str]:
    return [site for site, own in column.items() if own.kind in ("identifier", "date")]


def _features(
    name: str, column: BySite, rows: int, standardize: bool, notes: list[str]
) -> tuple[list[Feature], list[str]]:
    """A column's features, and its levels if it is categorical."""

    def left_out(reason: str) -> tuple[list[Feature], list[str]]:
        notes.append(f"Column {quoted(name)} is left out: {reason}.")
        return [], []

    def indicator(title: str, kind: Literal["level", "missing"], level: str, p: float) -> Feature:
        offset = p if standardize else 0.0
        return Feature(
            name=title, column=name, kind=kind, level=level, offset=offset, scale=1.0, fill=p
        )

    if unusable := _unusable(column):
        return left_out(f"it holds identifiers, free text or dates at {listed(unusable, 3)}")
    moments = {site: own.moments for site, own in column.items() if own.moments}
    features, levels = [], []
    if moments:
        for site, own in column.items():
            if {label_key(label) for label in own.counts} - GAPS_AMONG_NUMBERS:
                raise UserError(
                    f"Column {quoted(name)} holds numbers at {listed(moments, 3)} but categories "
                    f"at {quoted(site)} ({listed(own.counts, 4)}). Code it alike at all sites, "
                    "or list it in data.categorical or data.drop."
                )
        covered, mean, deviation = _pool(moments.values())
        if deviation or not standardize:
            offset, scale = (mean, deviation) if standardize else (0.0, 1.0)
            features.append(
                Feature(
                    name=name, column=name, kind="number", offset=offset, scale=scale, fill=mean
                )
            )
        _compare_units(name, moments, notes)
    else:
        counts = _merge(name, column, notes)
        covered, levels = sum(counts.values()), list(counts)
        if not covered:
            return left_out("no site has enough values in it")
        # Of two levels one indicator says all, and of one level none is needed.
        for level in levels if len(levels) > 2 else levels[1:]:
            features.append(indicator(f"{name} = {level}", "level", level, counts[level] / covered))
    if covered < rows:
        features.append(indicator(f"{name} missing", "missing", "", 1 - covered / rows))
    if not features:
        only_rare = levels == [OTHER]
        return left_out("all its categories are rare" if only_rare else "it is constant")
    return features, levels


def _pool(parts: Iterable[Moments]) -> tuple[int, float, float]:
    """The count, mean and standard deviation of all sites' values together."""
    parts = list(parts)
    count, base = sum(part.count for part in parts), parts[0].mean
    shift = math.fsum(part.count * (part.mean - base) for part in parts) / count
    squares = math.fsum(p.count * (p.variance + (p.mean - base - shift) ** 2) for p in parts)
    mean, deviation = base + shift, math.sqrt(squares / count)
    # A spread in the last bits is rounding, which scaling would turn into a feature.
    return count, mean, deviation if deviation > 4 * math.ulp(mean) else 0.0


def _compare_units(name: str, moments: Mapping[str, Moments], notes: list[str]) -> None:
    low = min(moments, key=lambda site: moments[site].mean)
    high = max(moments, key=lambda site: moments[site].mean)
    spreads = [math.sqrt(moments[site].variance) for site in (low, high)]
    if min(spreads) > 0 and moments[high].mean - moments[low].mean > 3 * sum(spreads):
        notes.append(
            f"Column {quoted(name)} averages {moments[low].mean:.4g} at {quoted(low)} but "
            f"{moments[high].mean:.4g} at {quoted(high)}. Check that the units are the same."
        )


def _merge(name: str, column: BySite, notes: list[str]) -> dict[str, int]:
    """All sites' categories in sorted order, each under its commonest spelling."""
    spellings: dict[str, Counter[str]] = {}
    for own in column.values():
        for label, count in own.counts.items():
            spellings.setdefault(label_key(label), Counter())[label] += count
    if len(spellings) > MAX_CATEGORIES + (OTHER in spellings):
        raise UserError(
            f"Column {quoted(name)} has {len(spellings):,} categories over all sites; "
            f"the limit is {MAX_CATEGORIES:,}."
        )
    for site, own in column.items():
        shared = any(
            spellings[label_key(label)].total() > count for label, count in own.counts.items()
        )
        if len(own.counts) > 1 and len(spellings) > len(own.counts) and not shared:
            notes.append(
                f"Column {quoted(name)} has {listed(own.counts, 4)} at {quoted(site)} and at no "
                "other site. Check that the sites code it alike."
            )
            break
    merged = {counts.most_common(1)[0][0]: counts.total() for counts in spellings.values()}
    return {label: merged[label] for label in sorted(merged, key=label_order)}


def _target(
    sites: Mapping[str, TableDescription], options: TableOptions, notes: list[str]
) -> dict[str, Any]:
    """The schema's fields that concern the target."""
    first_site, first = next(iter(sites.items()))
    name, task = first.target.name, first.task if options.task == "auto" else options.task
    for site, own in sites.items():
        if name_key(own.target.name) != name_key(options.target or name):
            raise UserError(
                f"Site {quoted(site)} predicts {quoted(own.target.name)}, "
                f"but data.target is {quoted(options.target or name)}."
            )
        if (own.positives is None) == bool(options.positive):
            raise UserError(f"Site {quoted(site)} and the server differ in data.positive.")
        if own.task != task:
            source = f"at {quoted(first_site)}" if options.task == "auto" else "by data.task"
            raise UserError(
                f"The target {quoted(name)} calls for {own.task} at {quoted(site)} but for {task} "
                f"{source}. Set data.task, and check that the sites code it alike."
            )
    column = {site: own.target for site, own in sites.items()}
    fields: dict[str, Any] = {"task": task, "target": name, "classes": [], "class_counts": []}
    if task == "classification":
        counts = _sides(name, sites, options) if options.positive else _classes(name, sites, notes)
        return fields | {"classes": list(counts), "class_counts": list(counts.values())}

    moments = {site: own.moments for site, own in column.items() if own.moments}
    _, mean, deviation = _pool(moments.values()) if moments else (0, 0.0, 0.0)
    if not deviation:
        raise UserError(f"The target {quoted(name)} is constant, or no site has enough values.")
    _compare_units(name, moments, notes)
    if options.task == "auto":
        notes.append(f"The target {quoted(name)} is taken for an amount, not classes (data.task).")
    return fields | (
        {"target_mean": mean, "target_scale": deviation} if options.standardize else {}
    )


def _classes(name: str, sites: Mapping[str, TableDescription], notes: list[str]) -> dict[str, int]:
    counts = _merge(name, {site: own.target for site, own in sites.items()}, notes)
    if len(counts) < 2:
        raise UserError(
            f"The target {quoted(name)} needs two classes, but the sites name "
            f"{listed(counts) or 'none'}. A site names a class only if it has at least "
            "data.min-category-count training rows of it; data.positive has no such need."
        )
    for own in sites.values():
        named = {label_key(label) for label in own.target.counts}
        unnamed = [label for label in counts if label_key(label) not in named]
        if len(unnamed) == 1:
            counts[unnamed[0]] += own.rows - own.target.covered
    last = list(counts)[-1]
    if len(counts) == 2 and label_key(last) not in _PLAINLY_POSITIVE:
        notes.append(f"{quoted(last)} is taken for the positive class (data.positive).")
    return counts


def _sides(
    name: str, sites: Mapping[str, TableDescription], options: TableOptions
) -> dict[str, int]:
    """The two classes of `data.positive`, under the users' own labels if there are just two."""
    rows = sum(own.rows for own in sites.values())
    positives = sum(own.positives or 0 for own in sites.values())
    labels = _merge(name, {site: own.target for site, own in sites.items()}, [])
    if positives in (0, rows):
        raise UserError(
            f"data.positive={options.positive} matches {'every' if positives else 'no'} value of "
            f"the target {quoted(name)}." + (f" It has {listed(labels)}." if labels else "")
        )
    test = positive_test(options.positive)
    names = sorted(labels, key=test)
    every_site_named = all(own.target.counts for own in sites.values())
    if [test(label) for label in names] != [False, True] or not every_site_named:
        names = ["negative", "positive"]
    return dict(zip(names, (rows - positives, positives), strict=True))


def _layouts(options: TableOptions) -> list[list[str]]:
    """A headerless file to predict from has all columns, or lacks the target, or all non-inputs."""
    names = split(options.columns)
    target = {name_key(options.target)}
    unused = target | name_keys(options.drop) | {name_key(options.site_column)}
    unused |= {name_key(options.group)} - {name_key(options.id_column)}
    layouts: list[list[str]] = []
    for absent in (set(), target, unused):
        layout = [name for name in names if name_key(name) not in absent]
        if layout and layout not in layouts:
            layouts.append(layout)
    return layouts
