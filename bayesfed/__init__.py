"""Bayesian federated learning on Flower."""
