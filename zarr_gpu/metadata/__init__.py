"""Metadata documents to one plain model, and back."""
