"""The bodies of the Open Inference Protocol, in JSON and with Triton's binary tensors."""

import asyncio
import struct
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from silvergrace.errors import InputError
from silvergrace.serving import limits
from silvergrace.serving.frontend.calls import Turns

JSON_LENGTH = "Inference-Header-Content-Length"
INPUT, OUTPUT = ({"name": name, "datatype": "BYTES", "shape": [-1]} for name in ("request", "response"))

CONFIG = {  # in the form of Triton's model configuration, where a batch size of 0 means that `dims` is the whole shape
    "platform": "silvergrace",
    "backend": "silvergrace",
    "max_batch_size": 0,
    "input": [{"name": INPUT["name"], "data_type": "TYPE_STRING", "dims": INPUT["shape"]}],
    "output": [{"name": OUTPUT["name"], "data_type": "TYPE_STRING", "dims": OUTPUT["shape"]}],
}
EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics"]

_LENGTH = struct.Struct("<I")
_ESCAPED_IN_COST = 2**15  # bytes


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[str | tuple[str]] | None = None
    parameters: dict[str, Any] | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class _Body(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: dict[str, Any] | None = None


class Inference(NamedTuple):
    """The content of one call to /infer."""

    requests: list[bytes]
    shape: list[int]  # [n] or [n, 1], which the output takes too
    id: str | None
    binary: bool  # whether the output is wanted so


def _elements(data: bytes) -> list[bytes]:
    elements: list[bytes] = []
    at = 0
    while at + _LENGTH.size <= len(data) and len(elements) <= limits.REQUESTS_IN_CALL:
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        elements.append(data[start:at])
    if at != len(data):
        raise InputError("the binary data does not fit the shape. Each element is a 4-byte length and that many bytes.")
    return elements


def read_call(body: bytes, json_length: str | None) -> Inference:
    try:
        cut = len(body) if json_length is None else int(json_length)
    except ValueError:
        cut = -1
    if not 0 <= cut <= len(body):
        raise InputError(f"header {JSON_LENGTH}: expected the number of bytes of JSON that begin the body.")
    try:
        call = msgspec.json.decode(body[:cut], type=_Body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"this is not an inference request: {error}.") from None
    inputs = [(one.name, one.datatype, len(one.shape), one.shape[1:]) for one in call.inputs]
    if inputs not in ([("request", "BYTES", 1, [])], [("request", "BYTES", 2, [1])]):
        raise InputError('expected one input, "request", of datatype BYTES and shape [n] or [n, 1].')
    if [one.name for one in call.outputs or []] not in ([], ["response"]):
        raise InputError('the only output is "response".')
    (tensor,) = call.inputs
    if tensor.shape[0] > limits.REQUESTS_IN_CALL:
        raise InputError(f"a call takes at most {limits.REQUESTS_IN_CALL} requests. Split this one.")
    if tensor.data is None:
        requests = _elements(body[cut:])
    else:
        requests = [(one if isinstance(one, str) else one[0]).encode() for one in tensor.data]
    if len(requests) != tensor.shape[0]:
        raise InputError(f"the input's shape is {tensor.shape}, but its data has length {len(requests)}.")
    binary = (call.parameters or {}).get("binary_data_output", False)
    for output in call.outputs or []:
        binary = (output.parameters or {}).get("binary_data", binary)
    return Inference(requests, tensor.shape, call.id, bool(binary))


async def write_reply(call: Inference, name: str, version: str | None, responses: list[bytes]) -> web.Response:
    output: dict[str, Any] = OUTPUT | {"shape": call.shape}
    fields = {"model_name": name, "model_version": version, "outputs": [output], "id": call.id}
    reply = {field: value for field, value in fields.items() if value}
    if not call.binary:
        output["data"], turns = [], Turns()
        for response in responses:
            if turns.is_over(len(response) // _ESCAPED_IN_COST):
                await asyncio.sleep(0)
            output["data"].append(msgspec.Raw(msgspec.json.encode(response.decode())))
        return web.Response(body=msgspec.json.encode(reply), content_type="application/json")
    parts = [part for response in responses for part in (_LENGTH.pack(len(response)), response)]
    output["parameters"] = {"binary_data_size": sum(map(len, parts))}
    head = msgspec.json.encode(reply)
    return web.Response(body=b"".join([head, *parts]), headers={JSON_LENGTH: str(len(head))})
