"""Solving the local problem on a site's rows."""
