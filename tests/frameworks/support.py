import os
import socket

# The examples choose a GPU by themselves where there is a real one.
ENVIRONMENT = os.environ | {
    "ZARR_GPU_DEVICE": "auto",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}


def torchrun():
    """Python's arguments that start a script in two processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
