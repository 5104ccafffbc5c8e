"""Readers, partitions, and the encoding that the sites agree."""
