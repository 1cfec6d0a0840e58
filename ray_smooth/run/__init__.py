"""The state of one run: its checked job, its output folder and the work that is left."""
