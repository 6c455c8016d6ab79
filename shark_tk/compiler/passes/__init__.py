"""Passes and analyses on the tile IR."""
