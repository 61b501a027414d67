"""The entry points of zarr_gpu, which zarr-python, xarray and pytest load into every program that uses them.

They lie outside `zarr_gpu` so that loading them does not import it. Each must load on any system and beside any
release of its host, and changes nothing until a program asks for zarr_gpu.
"""
