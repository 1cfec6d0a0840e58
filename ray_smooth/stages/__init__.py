"""The stages of a job, one file each. They get their workers as an argument, and know no Ray."""
