"""Prediction, metrics and the report."""
