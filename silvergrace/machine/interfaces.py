"""The network interface on which gloo and NCCL listen, as neither authenticates whoever connects."""

import os

import psutil


def keep_to_interface(address: str) -> None:
    """Has gloo and NCCL listen only on the interface of this address, unless the user has told them otherwise."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address == one.address.partition("%")[0] for one in addresses) or (
            address.startswith("127.") and any(one.address == "127.0.0.1" for one in addresses)
        ):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign it is a prefix
