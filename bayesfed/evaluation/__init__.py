"""Scoring a posterior on rows, and signs that training went wrong."""
