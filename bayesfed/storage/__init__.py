"""Files that survive a crash, and tensors kept within a memory budget."""
