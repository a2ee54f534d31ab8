"""What the handlers share: their settings, and the way from a batch of JSON requests to JSON responses."""

import gc
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch

from silvergrace.errors import InputError, StaleError
from silvergrace.limits import WARMED_K
from silvergrace.model import load
from silvergrace.runtime.engine import Pending, mode_of
from silvergrace.runtime.fields import read_fields
from silvergrace.runtime.index import Prepared
from silvergrace.serving import limits
from silvergrace.serving.frontend.answers import to_json, warm_up
from silvergrace.serving.http.bodies import check_size, decode_request
from silvergrace.serving.limits import HttpError
from silvergrace.serving.worker.commands import InferResult, encode_fields

Body = bytes | bytearray | str | dict[str, Any]  # TorchServe decodes a body, unless it is told not to
Result = bytes | HttpError

log = logging.getLogger("silvergrace")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a host's own configuration may say. All but `warmup_k` are arguments of `load`."""

    warmup_k: int = WARMED_K
    backend: str = "auto"
    state: str | None = None
    name: str | None = None


def read_settings(given: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(given, Settings, strict=False)  # Triton gives every value as text
    except msgspec.ValidationError as error:
        raise InputError(f"a setting is wrong: {error}. They are: {', '.join(Settings.__struct_fields__)}.") from None


class Responder:
    """A warm model, which answers batches of requests under the limits of our own host."""

    def __init__(self, path: str | os.PathLike[str], device: str | None, settings: Settings) -> None:
        options = msgspec.structs.asdict(settings)
        k = options.pop("warmup_k")
        self.model = load(path, device, **options)
        self.model.warmup(k)
        self._engine = self.model._engine
        warm_up()
        gc.collect()
        gc.freeze()  # a full collection over torch's objects would stall a batch

    def answer(self, bodies: Sequence[Body]) -> list[Result]:
        """Each request's response, or its error."""
        results: dict[int, Result] = {}
        waiting: dict[int, Prepared] = {}
        started: list[tuple[list[int], Pending]] = []
        for index, body in enumerate(bodies):
            try:
                waiting[index] = self._engine.prepare_parsed(limits.parse_within(_decode(body)))
            except Exception as error:
                results[index] = _failure(error)
            if self._fills_a_pass(waiting):
                started += self._submit(waiting, results)
                waiting = {}
        for indices, pending in started + self._submit(waiting, results):
            results.update(zip(indices, _responses(pending), strict=True))
        return [results[index] for index in range(len(bodies))]

    def _fills_a_pass(self, waiting: dict[int, Prepared]) -> bool:
        """Whether the device should start. These hosts give one batch at a time, so only its parts can overlap.

        A search costs about as much in two halves, and the decoder far more.
        """
        if len(waiting) == limits.BATCH // 2:
            return not any(request.encoded.decode for request in waiting.values())
        return len(waiting) == limits.BATCH

    def _submit(self, requests: dict[int, Prepared], results: dict[int, Result]) -> list[tuple[list[int], Pending]]:
        """Starts the requests. If that fails, it starts each alone, and puts the failures in `results`."""
        try:
            return [(list(requests), self._engine.submit(list(requests.values())))] if requests else []
        except Exception as error:
            if self._engine.device.type == "cuda":  # this raises if only a new process can use the GPU
                torch.cuda.default_stream(self._engine.device).synchronize()
            if len(requests) == 1:
                results[min(requests)] = _failure(error)
                return []
        return [one for index, request in requests.items() for one in self._submit({index: request}, results)]


def _decode(body: Body) -> dict[str, Any]:
    if isinstance(body, dict):
        return body
    if isinstance(body, str):
        body = body.encode(errors="surrogatepass")
    elif not isinstance(body, bytes | bytearray):
        raise InputError("Send one JSON object and nothing else, with Content-Type: application/json.")
    check_size(len(body), limits.BODY_BYTES)
    return decode_request(bytes(body))


def _responses(pending: Pending) -> list[bytes]:
    responses = []
    for request, hits in zip(pending.requests, pending.running.wait(), strict=True):
        ids = pending.ids(hits) if hits.slots is None else hits.slots.tobytes()
        fields = encode_fields(read_fields(pending.snapshot, request.encoded, hits))
        result = InferResult(mode_of(request), hits.scores.tobytes(), hits.sources.tobytes(), ids, False, fields)
        responses.append(to_json(result, pending.model_version))
    return responses


def _failure(error: Exception) -> HttpError:
    """A new error, as the traceback of the first would keep its batch."""
    if isinstance(error, InputError | HttpError):
        return HttpError(error.status if isinstance(error, HttpError) else 400, str(error))
    if isinstance(error, StaleError):
        return HttpError(503, str(error))
    log.error("request failed", exc_info=error)
    return HttpError(500, f"The model failed on this request ({type(error).__name__}).")
