"""A place in the model for the dictionary's categories and classes that no site has named."""

from bayesfed.data.tables.description import OTHER
from bayesfed.data.tables.options import MAX_FEATURES, TableOptions
from bayesfed.data.tables.schema import Feature, TableSchema
from bayesfed.data.tables.text import label_key, label_order, name_key
from bayesfed.errors import UserError


def with_declared_levels(schema: TableSchema, options: TableOptions) -> TableSchema:
    """So that a site that joins later can have them, and a rare class does not stop the run.

    Where sites have merged rare categories, those stay in `OTHER`, whose weight is trained.
    """
    if (dictionary := options.declared) is None:
        return schema

    def unnamed(name: str, named: list[str]) -> list[str]:
        field, keys = dictionary.by_key.get(name_key(name)), set(map(label_key, named))
        return [own for own in (field and field.levels) or () if label_key(own) not in keys]

    features, levels = [], dict(schema.levels)
    for name, positions in schema.inputs.items():
        own, named = [schema.features[at] for at in positions], levels.get(name, [OTHER])
        if OTHER not in named and (more := unnamed(name, named)):
            shares = {feature.level: feature.fill for feature in own if feature.kind == "level"}
            shares.setdefault(named[0], 1 - sum(shares.values()))
            levels[name] = every = sorted([*named, *more], key=label_order)
            indicators = [
                _indicator(name, level, shares.get(level, 0.0), options.standardize)
                for level in (every if len(every) > 2 else every[1:])
            ]
            own = indicators + [feature for feature in own if feature.kind != "level"]
        features += own
    if len(features) > MAX_FEATURES:
        raise UserError(f"data.dictionary makes over {MAX_FEATURES:,} features, the limit.")
    counts = dict(zip(schema.classes, schema.class_counts, strict=True))
    if counts and not schema.positive:
        counts |= dict.fromkeys(unnamed(schema.target, schema.classes), 0)
        counts = {label: counts[label] for label in sorted(counts, key=label_order)}
    changed = {"classes": list(counts), "class_counts": list(counts.values()), "levels": levels}
    kept = {name: getattr(schema, name) for name in TableSchema.model_fields}
    return TableSchema.model_validate(kept | changed | {"features": features})


def _indicator(name: str, level: str, share: float, centred: bool) -> Feature:
    offset, title = share if centred else 0.0, f"{name} = {level}"
    return Feature(
        name=title, column=name, kind="level", level=level, offset=offset, scale=1.0, fill=share
    )
