"""A TorchServe handler for any silvergrace artifact. It needs only torch. See docs/artifact.md."""

import json
import math
import re
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch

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
}


class Handler:
    """Serves the published file under TorchServe."""

    def initialize(self, context: Any) -> None:
        properties, extra = context.system_properties, {"manifest.json": ""}
        path = Path(properties["model_dir"], context.manifest["model"]["serializedFile"])
        device = "cpu" if properties.get("gpu_id") is None else f"cuda:{properties['gpu_id']}"
        self.module = torch.jit.load(path, map_location=device, _extra_files=extra)
        self.version = json.loads(extra["manifest.json"])["model_version"]

    def handle(self, batch: list[dict[str, Any]], context: Any) -> list[dict[str, Any]]:
        """A bad request fails alone."""
        responses = []
        for index, parts in enumerate(batch):
            context.set_response_content_type(index, "application/json")
            try:
                # Profiling and fusing would stall the first requests of each new shape.
                with torch.no_grad(), torch.jit.optimized_execution(False):
                    responses.append(self.respond(self.encode(parts.get("body", parts.get("data")))))
            except ValueError as error:
                context.set_response_status(400, "Bad Request", index)
                responses.append({"code": 400, "type": "BadRequestException", "message": str(error)})
        return responses

    def encode(self, body: Any) -> Any:
        """Raises ValueError for everything that can be wrong with a request."""
        given = json.loads(body) if isinstance(body, bytes | bytearray | str) else body
        if not isinstance(given, dict):
            raise ValueError("Send one JSON object, with Content-Type: application/json.")
        if unknown := given.keys() - DEFAULTS.keys():
            raise ValueError(f"unknown field {min(unknown)!r}. The fields are {', '.join(DEFAULTS)}.")
        request = DEFAULTS | {name: value for name, value in given.items() if value is not None}
        for name, default in DEFAULTS.items():
            if name != "user_id" and default is not None and type(request[name]) is not type(default):
                raise ValueError(f"field {name}: expected a value such as {json.dumps(default)}.")
        try:
            return self.module.codec(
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
                request["prompt_ids"],
            )
        except torch.jit.Error as error:
            raise ValueError(str(error).strip().splitlines()[-1]) from None
        except (RuntimeError, TypeError, OverflowError) as error:  # an argument of the wrong type
            raise ValueError(str(error).splitlines()[0]) from None

    def respond(self, request: Any) -> dict[str, Any]:
        ids, scores, sources = self.module.answer(request)
        mode = "ann" if not request.decode else "hybrid" if request.search else "generative"
        return {"ids": ids, "scores": scores.tolist(), "sources": sources, "mode": mode, "model_version": self.version}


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
