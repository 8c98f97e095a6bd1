"""Lightning's import names, and the private names that libraries built on it reach for."""
