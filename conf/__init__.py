"""The default of every setting, as Hydra config files."""
