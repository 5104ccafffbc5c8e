"""Who takes part, which replies count, and how they become a total."""
