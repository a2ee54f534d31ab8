import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """A place where no state has been made."""
    return tmp_path / "state" if request.param == "sqlite" else request.getfixturevalue("database_url")
