"""Runs and sweeps described by a config. Nothing here imports torch until the config is valid."""
