"""A regular package, so that a `tests` that some other distribution installs cannot hide it."""
