"""Fitting the global posterior to one site: a personaliser a file."""
