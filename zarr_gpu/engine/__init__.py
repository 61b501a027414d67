"""Carries out plans: locate, fetch, decode and gather, and the reverse."""
