"""A stock Flower app with a Bayesian strategy. docs/flower.md shows what changed."""
