"""The bodies of the Open Inference Protocol."""

import json
import struct

import pytest

from silvergrace import InputError
from silvergrace.serving.frontend.open_inference import read_call


@pytest.mark.parametrize(
    ("shape", "data", "length"),
    [
        ([1], b"\x02\0", None),
        ([1], struct.pack("<I", 3) + b"{}", None),
        ([2], struct.pack("<I", 2) + b"{}", None),
        ([1, 2], (struct.pack("<I", 2) + b"{}") * 2, None),
        ([1, 1, 1], struct.pack("<I", 2) + b"{}", None),
        ([], struct.pack("<I", 2) + b"{}", None),
        ([1], struct.pack("<I", 2) + b"{}", "x"),
        ([1], struct.pack("<I", 2) + b"{}", "9999"),
    ],
)
def test_a_binary_tensor_that_does_not_add_up(shape, data, length):
    head = json.dumps({"inputs": [{"name": "request", "datatype": "BYTES", "shape": shape}]}).encode()
    with pytest.raises(InputError):
        read_call(head + data, length or str(len(head)))
