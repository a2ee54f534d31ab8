"""A TorchServe handler for any silvergrace artifact. It needs only torch. See docs/hosts.md."""

import json
import logging
import math
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

DEFAULTS = {
    "user_id": "",
    "history": [],
    "user": {},
    "k": 100,
    "mode": "hybrid",
    "time": None,
    "filter": "",
    "exclude": [],
    "vector": None,
    "rank": True,
    "cap": None,
    "prompt_ids": None,
    "candidates": None,
    "fields": None,
    "exclude_campaigns": None,
    "exclude_advertisers": None,
}
LISTS = ["candidates", "fields", "exclude_campaigns", "exclude_advertisers"]
SOURCES = ["", "ann", "generative", "both"]
MOST_IN_PASS, MOST_RESULTS = 16, 2**16  # the file's operations take memory for each request and each result


class Handler:
    """Serves the published file under TorchServe."""

    def initialize(self, context: Any) -> None:
        properties, extra = context.system_properties, {"manifest.json": ""}
        path = Path(properties["model_dir"], context.manifest["model"]["serializedFile"])
        device = "cpu" if properties.get("gpu_id") is None else f"cuda:{properties['gpu_id']}"
        self.module = torch.jit.load(path, map_location=device, _extra_files=extra)
        self.version = json.loads(extra["manifest.json"])["model_version"]
        ids = self.module.codec.to("cpu").ids  # on a GPU, each of the codec's look-ups would wait for the device
        # Python cuts ids from their bytes many times faster than the file's `codec.ids.read`.
        self.id_bytes, self.id_offsets = bytearray(len(ids.packed)), ids.offsets
        torch.frombuffer(self.id_bytes, dtype=torch.uint8).copy_(ids.packed)
        self.threads = ThreadPoolExecutor(4)  # to encode, as the file's code runs without Python's lock

    def handle(self, batch: list[dict[str, Any]], context: Any) -> list[str]:
        """A bad request fails alone."""
        responses, groups = {}, defaultdict(dict)
        bodies = [parts.get("body", parts.get("data")) if len(parts) == 1 else None for parts in batch]
        # Profiling and fusing would stall the first requests of each new shape.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            for index, encoding in enumerate([self.threads.submit(self.encode, body) for body in bodies]):
                try:
                    request, fields = encoding.result()
                except (ValueError, RecursionError) as error:
                    responses[index] = {"code": 400, "type": "BadRequestException", "message": str(error)}
                else:  # a pass costs what its dearest request does, so only like ones share it
                    # Candidates widen the beam where nothing is searched. Format 1 has none.
                    alone = not request.search and getattr(request, "has_candidates", False)
                    kind = max(request.k - 1, 127).bit_length(), request.cap > 0, request.decode, index if alone else -1
                    groups[kind][index] = request, fields
            for (bits, capped, *_), requests in groups.items():
                indices, size = list(requests), min(MOST_IN_PASS, max(MOST_RESULTS >> (bits + 2 * capped), 1))
                for first in range(0, len(indices), size):
                    part = indices[first : first + size]
                    responses.update(zip(part, self.attempt([requests[index] for index in part])))
        for index, response in responses.items():
            context.set_response_content_type(index, "application/json")
            if "code" in response:
                context.set_response_status(response["code"], HTTPStatus(response["code"]).phrase, index)
        return [json.dumps(responses[index]) for index in range(len(batch))]  # TorchServe would indent it, slowly

    @torch.jit.optimized_execution(False)  # which is set for each thread
    def encode(self, body: Any) -> tuple[Any, list[str] | None]:
        """The encoded request, and its fields. Raises ValueError for everything that can be wrong with a request."""
        given = json.loads(body, object_pairs_hook=distinct) if isinstance(body, bytes | bytearray | str) else body
        if not isinstance(given, dict):
            raise ValueError("Send one JSON object, with Content-Type: application/json.")
        if unknown := given.keys() - DEFAULTS.keys():
            raise ValueError(f"unknown field {min(unknown)!r}. The fields are {', '.join(DEFAULTS)}.")
        request = DEFAULTS | {name: value for name, value in given.items() if value is not None}
        for name, default in DEFAULTS.items():
            if name != "user_id" and default is not None and type(request[name]) is not type(default):
                raise ValueError(f"field {name}: expected a value such as {json.dumps(default)}.")
        if wrong := [name for name in LISTS if not isinstance(request[name], list | None)]:
            raise ValueError(f"field {wrong[0]}: expected a list.")
        later = {name: spell_all(request[name]) for name in LISTS if request[name] is not None}
        later |= {} if request["prompt_ids"] is None else {"prompt_ids": request["prompt_ids"]}
        try:
            encoded = self.module.codec(
                spell_all(request["history"]),
                {name: spell_all(held) for name, held in request["user"].items() if held is not None},
                request["k"],
                request["mode"],
                to_seconds(request["time"]),
                request["filter"],
                spell_all(request["exclude"]),
                None if request["vector"] is None else torch.tensor(request["vector"], dtype=torch.float32),
                request["rank"],
                request["cap"],
                **later,  # which format 1 does not take
            )
        except torch.jit.Error as error:
            raise ValueError(str(error).strip().splitlines()[-1]) from None
        except (RuntimeError, TypeError, OverflowError) as error:  # an argument of the wrong type
            raise ValueError(str(error).splitlines()[0]) from None
        return encoded, later.get("fields")

    def attempt(self, requests: list[Any]) -> list[dict[str, Any]]:
        """Answers the requests together, or if that fails, each alone."""
        try:
            return self.respond(requests)
        except (RuntimeError, torch.jit.Error):
            if len(requests) == 1:
                logging.exception("The model failed on a request.")
                return [{"code": 500, "type": "InternalServerErrorException", "message": "The model failed."}]
        return [response for request in requests for response in self.attempt([request])]

    def respond(self, requests: list[Any]) -> list[dict[str, Any]]:
        batch = tuple(
            torch.cat(parts) if parts[0].dim() == 1 else pad_sequence([part[0] for part in parts], True, -1)
            for parts in zip(*(self.module.tensors(request) for request, _ in requests))
        )
        responses = []
        for (request, fields), rows, scores, sources in zip(requests, *(found.cpu() for found in self.module(batch))):
            rows, scores = rows[rows >= 0].long(), scores[rows >= 0]
            spans = zip(self.id_offsets[rows].tolist(), self.id_offsets[rows + 1].tolist())
            responses.append(
                {
                    "ids": [self.id_bytes[start:end].decode() for start, end in spans],
                    "scores": (scores if scores.dim() == 1 else scores[:, 0]).tolist(),
                    "sources": [SOURCES[code] for code in sources[: len(rows)].tolist()],
                    "mode": "ann" if not request.decode else "hybrid" if request.search else "generative",
                    "model_version": self.version,
                }
                | ({} if fields is None else {"fields": self.module.read_fields(fields, rows, scores)})
            )
        return responses


def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a field is given twice. Keep one.")
    return found


def spell_all(values: Any) -> list[str]:
    return [spell(value) for value in (values if isinstance(values, list) else [values])]


def spell(value: Any) -> str:
    """The file compares values as text: booleans in lower case, and numbers with no exponent or idle zeros."""
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return json.dumps(value)
    if not isinstance(value, float) or not math.isfinite(value):
        raise ValueError(f"{json.dumps(value)[:80]} is not text, a finite number or a boolean.")
    return str(int(value)) if value.is_integer() and abs(value) <= 2**64 else format(Decimal(repr(value)), "f")


def to_seconds(moment: Any) -> float:
    """The file itself refuses a count that is not seconds."""
    if moment is None:
        return time.time()
    if isinstance(moment, str):
        if re.fullmatch(r"[0-9]{9,}(\.[0-9]+)?", moment):  # fromisoformat would find a date in some of these
            return float(moment)
        parsed = datetime.fromisoformat(moment)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    if type(moment) not in (int, float):
        raise ValueError("field time: write ISO 8601, such as 2026-03-01T12:00:00Z, or Unix seconds.")
    return float(moment)
