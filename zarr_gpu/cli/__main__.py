import sys

from zarr_gpu.cli.main import main

sys.exit(main())
