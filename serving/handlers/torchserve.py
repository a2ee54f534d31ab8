"""A handler for TorchServe. An archive's handler file needs one line, which imports `handle` from here."""

import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

from silvergrace.errors import InputError
from silvergrace.serving.handlers.responder import Responder, read_settings
from silvergrace.serving.limits import HttpError

__all__ = ["Handler", "handle"]


class Handler:
    """Serves an archive's serialized file, with the settings under `handler` in its config file."""

    def initialize(self, context: Any) -> None:
        properties, file = context.system_properties, context.manifest["model"].get("serializedFile")
        if not file:
            raise InputError("the archive has no model. Give torch-model-archiver --serialized-file MODEL.")
        device = "cpu" if properties.get("gpu_id") is None else f"cuda:{properties['gpu_id']}"
        settings = read_settings((getattr(context, "model_yaml_config", None) or {}).get("handler") or {})
        self._responder = Responder(Path(properties["model_dir"], file), device, settings)

    def handle(self, batch: list[dict[str, Any]], context: Any) -> list[bytes]:
        """Each request's JSON. A bad request gets its own status, and the others are answered."""
        responses = []
        for index, result in enumerate(self._responder.answer([_body(parts) for parts in batch])):
            context.set_response_content_type(index, "application/json")
            if isinstance(result, HttpError):
                context.set_response_status(result.status, HTTPStatus(result.status).phrase, index)
                result = json.dumps({"code": result.status, "type": result.kind, "message": str(result)}).encode()
            responses.append(result)
        return responses


def _body(parts: dict[str, Any]) -> Any:
    """The request, if it is the call's only part. Any other part could be a filter, which must not be dropped."""
    return next(iter(parts.values())) if parts.keys() in ({"body"}, {"data"}) else None


_handler = Handler()  # a worker of TorchServe has one model


def handle(batch: list[dict[str, Any]] | None, context: Any) -> list[bytes] | None:
    """TorchServe's entry point, which it first calls without a batch. It would not find a class that is imported."""
    if batch is None:
        _handler.initialize(context)
        return None
    return _handler.handle(batch, context)
