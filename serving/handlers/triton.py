"""A model for Triton Inference Server. Its model.py needs one line, which imports `TritonPythonModel` from here."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend  # type: ignore[import-not-found]  # only the server has it

from silvergrace.serving import limits
from silvergrace.serving.limits import HttpError

__all__ = ["TritonPythonModel"]


class TritonPythonModel:
    """Serves the file model.pt of a version's folder, with the `parameters` of config.pbtxt as its settings."""

    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        config.add_input({"name": "request", "data_type": "TYPE_STRING", "dims": [1]})
        config.add_output({"name": "response", "data_type": "TYPE_STRING", "dims": [1]})
        if not config.as_dict()["max_batch_size"]:
            config.set_max_batch_size(limits.REQUESTS_IN_CALL)
        config.set_dynamic_batching()
        return config

    def initialize(self, arguments: dict[str, str]) -> None:
        # The server completes the config in a process of its own, which need not wait for torch.
        from silvergrace.serving.handlers.responder import Responder, read_settings

        parameters = json.loads(arguments["model_config"]).get("parameters", {})
        # Those in capitals, such as EXECUTION_ENV_PATH, are the back end's own.
        settings = read_settings({name: one["string_value"] for name, one in parameters.items() if not name.isupper()})
        devices = {"CPU": "cpu", "GPU": f"cuda:{arguments['model_instance_device_id']}"}
        path = Path(arguments["model_repository"], arguments["model_version"], "model.pt")
        self._responder = Responder(path, devices.get(arguments["model_instance_kind"]), settings)

    def execute(self, calls: list[Any]) -> list[Any]:
        tensors = [backend.get_input_tensor_by_name(call, "request").as_numpy() for call in calls]
        results = iter(self._responder.answer([body for tensor in tensors for body in tensor.flat]))
        return [_reply(list(itertools.islice(results, tensor.size)), tensor.shape) for tensor in tensors]


def _reply(results: list[bytes | HttpError], shape: tuple[int, ...]) -> Any:
    """A call of one request has its status. Among several, an error stands in a bad one's place, but 503 is for all."""
    errors = [one for one in results if isinstance(one, HttpError) and (len(results) == 1 or one.status == 503)]
    if errors:
        error = errors[0]
        codes = {500: backend.TritonError.INTERNAL, 503: backend.TritonError.UNAVAILABLE}
        code = codes.get(error.status, backend.TritonError.INVALID_ARG)
        return backend.InferenceResponse(error=backend.TritonError(str(error), code))
    texts = [json.dumps({"error": str(one)}).encode() if isinstance(one, HttpError) else one for one in results]
    return backend.InferenceResponse([backend.Tensor("response", np.array(texts, dtype=object).reshape(shape))])
