"""The version of ray-smooth."""

VERSION = "0.2.0.dev0"
