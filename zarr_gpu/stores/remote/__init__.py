"""Stores behind a network, or behind another library."""
