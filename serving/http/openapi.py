"""Declaring a route, and a port's OpenAPI description, which is made from the declarations."""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web

from silvergrace.errors import InputError
from silvergrace.limits import MAX_FIELDS, MAX_K, MAX_PROMPT
from silvergrace.request.parsing import DEFAULT_K, MODES
from silvergrace.request.response import source_names
from silvergrace.serving import limits
from silvergrace.serving.http import ports
from silvergrace.serving.http.bodies import read_bytes
from silvergrace.text.messages import shown
from silvergrace.version import release

Schema = dict[str, Any]
Handler = TypeVar("Handler")


def _list(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


_TEXT, _NUMBER, _INTEGER = {"type": "string"}, {"type": "number"}, {"type": "integer"}
_ID = {"type": ["string", "integer"]}
REQUEST = _object(
    user_id=_ID,
    history=_list(_ID, maxItems=limits.HISTORY),
    user={"type": "object"},
    filter=_TEXT | {"maxLength": limits.FILTER},
    exclude=_list(_ID, maxItems=limits.EXCLUDE),
    exclude_campaigns=_list(_ID, maxItems=limits.EXCLUDE),
    exclude_advertisers=_list(_ID, maxItems=limits.EXCLUDE),
    candidates=_list(_ID, maxItems=limits.EXCLUDE),
    fields=_list(_TEXT, maxItems=MAX_FIELDS),
    vector=_list(_NUMBER),
    prompt_ids=_list(_INTEGER, minItems=1, maxItems=MAX_PROMPT),
    k=_INTEGER | {"minimum": 1, "maximum": MAX_K, "default": DEFAULT_K},
    mode={"enum": MODES},
    rank={"type": "boolean"},
    cap={"type": "object", "additionalProperties": _INTEGER},
    time={"type": ["string", "number"]},
) | {"additionalProperties": False}
RESPONSE = _object(
    ids=_list(_TEXT),
    scores=_list(_NUMBER),
    sources=_list({"enum": source_names()[1:]}),
    mode={"enum": MODES},
    model_version=_TEXT,
    fields={"type": "object", "additionalProperties": {"type": "array"}},
    experiment=_TEXT,
    arm=_TEXT,
)
_TENSORS = _list(_object(name=_TEXT, datatype={"const": "BYTES"}, shape=_list(_INTEGER), data=_list(_TEXT)))
TENSOR_REQUEST = _object(id=_TEXT, inputs=_TENSORS)
TENSOR_RESPONSE = _object(id=_TEXT, model_name=_TEXT, model_version=_TEXT, outputs=_TENSORS)
_COMPONENT = "#/components/schemas/{name}"


class _Route(NamedTuple):
    methods: list[str]
    paths: tuple[str, ...]
    takes: type | Schema | None
    gives: type | Schema | None
    query: tuple[str, ...]
    required: tuple[str, ...]


def route(
    methods: str,
    *paths: str,
    takes: type | Schema | None = None,
    gives: type | Schema | None = None,
    query: tuple[str, ...] = (),
    required: tuple[str, ...] = (),
) -> Callable[[Handler], Handler]:
    """Makes a method the handler of these paths, for HTTP methods such as "POST PUT". Its docstring is its summary.

    A body is a struct or a schema. `query` names every parameter that it takes, and `required` those that it needs.
    """

    def declare(handler: Handler) -> Handler:
        vars(handler)["route"] = _Route(methods.split(), paths, takes, gives, query, required)
        return handler

    return declare


def _content(body: type | Schema | None) -> Schema:
    schema = {"$ref": _COMPONENT.format(name=body.__name__)} if isinstance(body, type) else body or {}
    return {"content": {"application/json": {"schema": schema}}}


def _operation(declared: _Route, path: str, summary: str) -> Schema:
    error = _object(error=_TEXT) if path.startswith("/v2") else _object(code=_INTEGER, type=_TEXT, message=_TEXT)
    places = dict.fromkeys(re.findall(r"{(\w+)", path), "path") | dict.fromkeys(declared.query, "query")
    return {
        "summary": summary,
        "parameters": [
            {"name": one, "in": place, "required": place == "path" or one in declared.required, "schema": _TEXT}
            for one, place in places.items()
        ],
        **({} if declared.takes is None else {"requestBody": {"required": True, **_content(declared.takes)}}),
        "responses": {
            "200": {"description": "Success", **_content(declared.gives)},
            "default": {"description": "An error", **_content(error)},
        },
    }


def _strictly(handler: ports.Handler, declared: _Route) -> ports.Handler:
    async def checked(request: web.Request) -> web.StreamResponse:
        for name in request.query:
            if name not in declared.query:
                taken = f"only {', '.join(declared.query)}" if declared.query else "none"
                raise InputError(f"parameter {shown(name)} is not supported. This route takes {taken}.")
            if len(request.query.getall(name)) > 1:
                raise InputError(f"parameter {name} is given twice. Give it once.")
        if declared.takes is None and (await read_bytes(request)).strip() not in (b"", b"{}"):
            raise InputError("this route takes no body. Give any parameters in the URL.")
        return await handler(request)

    return checked


def routes_of(title: str, *owners: object, strict: bool = False) -> list[web.RouteDef]:
    """The routes that these objects' methods declare, and TorchServe's route for their description.

    With `strict`, a route refuses any parameter or body that it does not declare.
    """
    routes, structs, paths = [], [], dict[str, Schema]()
    methods = [getattr(owner, name) for owner in owners for name in vars(type(owner))]
    for handler in [one for one in methods if hasattr(one, "route")]:
        declared: _Route = handler.route
        structs += [body for body in (declared.takes, declared.gives) if isinstance(body, type)]
        for path, method in itertools.product(declared.paths, declared.methods):
            routes.append(web.route(method, path, _strictly(handler, declared) if strict else handler))
            template = re.sub(r":[^}]*}", "}", path)  # OpenAPI has no patterns in a path
            paths.setdefault(template, {})[method.lower()] = _operation(declared, path, handler.__doc__)
    _, schemas = msgspec.json.schema_components(structs, ref_template=_COMPONENT)
    description = {
        "openapi": "3.1.0",
        "info": {"title": title, "version": release()},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"token": []}],
    }

    async def describe(request: web.Request) -> web.Response:
        return ports.json_reply(description)

    return [*routes, web.get("/api-description", describe)]
