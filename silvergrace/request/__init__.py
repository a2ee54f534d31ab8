"""A request and its response, checked and in canonical form. Nothing here imports torch.

To add a field:

1. Add it to `Request` and `parse_request`, and to `REQUEST` in `serving/http/openapi.py`.
2. Put its limit in `limits.py` and any tighter one of the host's in `serving/limits.py`, where `cost_of` should count a
   list. Check it in `checks.py`, or in `layers/codec/plan.py` if that depends on the model.
3. If it reaches the device, add it to `Encoded` in `layers/codec/requests.py`, the scripted codec. In the fast codec,
   name it in `SCALARS` or `LISTS` of `runtime/encoding/packed.py`, and give it to `pack` in `RequestEncoding.encode`,
   once for the published segment and once for each fresh one. Front ends run that code, so a table that it reads is a
   `Part` that holds NumPy arrays.
4. Add it to `Batch` and `describe_forward` in `layers/codec/batch.py` and to `collate.py`, and read it in
   `layers/pipeline.py`. A list also needs a width, in `Widths` of `runtime/staging.py`, `graph_widths` and
   `export/graph.py`. A field that turns a step on goes in `Stages`. One that adds to the response goes in `Response`,
   `InferResult` and `to_json` of `serving/frontend/answers.py`.
5. For bare torch, add an optional argument to `Retriever.recommend` and to `export/codec.py`, after those that they
   have, and pass it on in `examples/torchserve/handler.py`.
"""
