"""Real hosts of several ranks, on loopback."""

import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.serving.hosts import FREE_PORTS, Host, running


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def serve_command(path, device="cpu"):
    return "-m", "silvergrace", "serve", path, *FREE_PORTS, "--device", device


def variables(rank, size, port):
    return {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


@contextmanager
def under_torchrun(path, size, restarts=0, device="cpu", **variables):
    options = "--nproc-per-node", size, "--max-restarts", restarts, "--master-addr", "127.0.0.1"
    command = "-m", "torch.distributed.run", *options, "--master-port", free_port(), *serve_command(path, device)
    with running(*command, GLOO_SOCKET_IFNAME="lo", **variables) as (process, log):
        try:
            yield Host(process, log)
        except BaseException:
            print(log()[-6000:])
            for one in family(process) if process.poll() is None else ():  # each rank has a session of its own
                with suppress(psutil.NoSuchProcess):
                    one.kill()
            raise


def rank_of(host, rank):
    """The process of one rank, under torchrun."""
    return next(one for one in host.children() if one.environ().get("RANK") == str(rank))


class ByHand(ExitStack):
    """Ranks that nothing restarts, as on several machines."""

    def __init__(self, path, size, **shared):
        super().__init__()
        self._path, self._size, self._port, self._shared = path, size, free_port(), shared

    def environment(self, rank):
        return variables(rank, self._size, self._port) | self._shared

    def start(self, rank):
        return self.enter_context(running(*serve_command(self._path), **self.environment(rank)))
