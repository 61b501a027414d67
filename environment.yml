# In a clone: conda env create -f environment.yml
name: zarr_gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cramjam
  - fsspec
  - numcodecs
  - numpy
  - python-isal
  - zstandard
  - cupy>=14
  # For a driver older than 580, change 13 to 12 here and in the last package.
  - cuda-version=13.*
  - pip
  - pip:
      # This also brings the requirements that are not listed above.
      - .
      # conda-forge has nvCOMP 5, which names some functions differently.
      - nvidia-libnvcomp-cu13>=6,<7
