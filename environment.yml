# In a clone: conda env create -f environment.yml
name: zarr_gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - cramjam>=2.9
  - fsspec>=2025.3
  - google-crc32c>=1.6
  - ml_dtypes>=0.5
  - numcodecs>=0.16
  - numpy>=2.1
  - cupy>=14
  # For a driver older than 580, change 13 to 12 here and in the last package.
  - cuda-version=13.*
  - pip
  - pip:
      - .
      # conda-forge has nvCOMP 5, which names some functions differently.
      - nvidia-libnvcomp-cu13>=6,<7
