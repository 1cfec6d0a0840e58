"""The command line: one job, a sweep or the self-test."""
