"""Object storage: models and data from a URL, and results to one."""
