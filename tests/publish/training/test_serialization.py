"""What ranks send and checkpoints hold, and that no source file could read a pickle instead."""

import ast
import io
import math
import pickle
import re

import numpy as np
import pytest
import torch

from silvergrace.indexing.strings import string_table
from silvergrace.layers.towers.item_encoder import AttributeSpace, ContentSpace
from silvergrace.publish.training.content import CONTENT_CLASSES
from silvergrace.publish.training.serialization import MalformedError, dump, load
from tests.test_layout import sources

# Torch's collectives of objects, and its RPC, checkpoints and rendezvous, all unpickle what they are sent.
UNPICKLES = re.compile(
    r"pickle|\b(dill|marshal|shelve)\b|\b(torch|joblib)\.load\b|\b(all_gather|gather)_object\b|_object_list\b"
    r"|\b(distributed|dist)\.(rpc|checkpoint|elastic)\b|multiprocessing\.(connection|managers)"
)


def written(value, classes=()):
    dump(value, file := io.BytesIO(), classes)
    return file.getvalue()


def test_values_come_back_with_their_types_and_strides():
    plain = {0: (None, True, 2**70, -math.inf, "é\udcff"), "tensor": [{"dict": 0.1}, ()]}
    assert repr(load(io.BytesIO(written(plain)))) == repr(plain)
    grid = torch.arange(24.0).view(2, 3, 4)
    tensors = [grid.permute(2, 0, 1), grid.bfloat16(), grid > 3, torch.tensor(7), torch.zeros(0, 5), grid[0, :1, 0]]
    *found, array, number = load(io.BytesIO(written([*tensors, np.int32([[1, 2]]).T, np.float32(0.5)])))
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)
    assert found[0].stride() == tensors[0].stride()
    assert (array.tolist(), array.dtype, number) == ([[1], [2]], np.int32, 0.5)


def test_only_the_named_classes_are_written_and_made():
    attributes = AttributeSpace(["brand"], string_table(["0=x"]), torch.ones(2), [2], torch.eye(3), torch.zeros(0, 0))
    space = ContentSpace("tfidf", 2, "", string_table(["golf"]), torch.eye(2).half(), attributes=attributes)
    found = load(io.BytesIO(data := written(space, CONTENT_CLASSES)), CONTENT_CLASSES)
    torch.testing.assert_close(found.state_dict(), space.state_dict())
    assert (found.source, found.columns(), found.keys.find(["golf"])) == ("tfidf", ["brand"], [0])
    with pytest.raises(MalformedError, match="ContentSpace"):
        load(io.BytesIO(data))
    with pytest.raises(TypeError, match="ContentSpace"):
        written(space)


def test_a_pickle_or_a_damaged_file_is_refused():
    torch.save({"inputs": ""}, saved := io.BytesIO())
    whole = written(value := {"weights": torch.ones(3)})
    for data in (pickle.dumps({}), saved.getvalue(), whole[:-9], b""):
        with pytest.raises(MalformedError):
            load(io.BytesIO(data))
    for at in range(len(whole)):
        try:
            found = load(io.BytesIO(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]))
        except MalformedError:
            continue
        torch.testing.assert_close(found, value)  # the bit was one that nothing reads


def unpickling(code):
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import | ast.Attribute):
            names.append(ast.unparse(node))
        elif isinstance(node, ast.keyword):
            names.append(node.arg or "")
    return [name for name in names if UNPICKLES.search(name)]


def test_no_source_file_calls_what_reads_a_pickle():
    found = {str(installed) for installed, file in sources().items() if unpickling(file.read_text())}
    assert found == {
        "silvergrace/artifact/unpickling.py",  # reads a model's file, which is code anyway
        "silvergrace/serving/rpc/shared_parts.py",  # reads memory passed by descriptor, which no network can carry
    }
    seen = "dist.broadcast_object_list(x)", "from torch.distributed import all_gather_object", "torch.load(file)"
    assert all(map(unpickling, [*seen, "import pickle", "np.load(file, allow_pickle=True)"]))
