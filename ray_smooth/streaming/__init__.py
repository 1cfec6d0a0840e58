"""Runs a model of any size one layer at a time. It knows no scheme."""
