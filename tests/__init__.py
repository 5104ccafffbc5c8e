"""A regular package, since an installed one named `tests` would hide a namespace package."""
