"""torchrun for two ranks, with its store on loopback. torch's own would listen on every interface."""

import socket
import sys

from torch.distributed import TCPStore, run


def loopback_store():
    """Whatever asks this process for a store on the same port shares this one."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


if __name__ == "__main__":
    store = loopback_store()
    run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])
