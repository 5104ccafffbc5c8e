"""Gaussians and their barycentres: pure maths, with no I/O and no Flower."""
