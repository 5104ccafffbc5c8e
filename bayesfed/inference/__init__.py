"""The saved model and its predictions."""
