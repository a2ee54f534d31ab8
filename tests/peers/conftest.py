import os
import shutil

import pytest

import silvergrace.publish
from tests.docs.pages import ROOT
from tests.released.models import artifact_path, items


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """What the manual's commands expect of their folder."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", folder / "examples")
    config = {"user_attributes": {"country": "text", "age": "number", "interests": "text"}}
    silvergrace.publish.build(items(), from_model=artifact_path(1), config=config, out=folder / "demo/model.pt")
    return folder


@pytest.fixture(scope="session")
def model(clone):
    return silvergrace.load(clone / "demo/model.pt", "cpu")


@pytest.fixture(scope="module")
def only_torch(tmp_path_factory):
    """An environment in which importing silvergrace fails."""
    folder = tmp_path_factory.mktemp("hidden")
    (folder / "silvergrace.py").write_text("raise ImportError('this host has only torch')")
    return os.environ | {"PYTHONPATH": str(folder)}
