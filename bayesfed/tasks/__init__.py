"""Data readers, partitions and models."""
