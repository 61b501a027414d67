"""Codecs, each with a host form and, where it pays, a device form."""
