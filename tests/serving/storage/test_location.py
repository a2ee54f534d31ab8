"""What `--state` takes, and that no message has a password."""

import sys
from pathlib import Path

import pytest

from silvergrace import InputError
from silvergrace.serving.storage.location import encode_location, parse_location
from silvergrace.serving.storage.state import State


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ads:s3%2Fcret@db:5432/ads?sslmode=require", "postgresql://ads@db:5432/ads"),
        ("postgres://a,[::1]:5/ads?password=s3cret", "postgres://a,[::1]:5/ads"),
        ("postgresql://:s3cret@/ads", "postgresql:///ads"),
        ("postgresql://", "postgresql://"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    location = parse_location(url)
    assert (str(location), repr(location), parse_location(encode_location(location)).secret) == (shown, shown, url)


@pytest.mark.parametrize(
    "folder", ["state", "/a/host=b/postgres", "postgres", "a:b", "env=prod zone=a", "/postgres//a:b@c", "\udce9tat"]
)
def test_anything_else_is_a_folder(folder):
    assert parse_location(encode_location(parse_location(folder))) == Path(folder)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ads:s3c/ret@127.0.0.1/ads",
        "postgresql://ads:12/s3c@127.0.0.1/ads",
        "postgresql://ads:a@s3cret@127.0.0.1/ads",
        "postgresql://ads:s3cret/ads",
        "postgresql://ads:s3c%zz@127.0.0.1/ads",
        "postgresql://127.0.0.1/ads?password=a&s3cret",
        "postgresql:/ads:s3cret@127.0.0.1/ads",
        "postgresql+psycopg://ads:s3cret@127.0.0.1/ads",
        "mysql://ads:s3cret@127.0.0.1/ads",
        "host=127.0.0.1 password=s3cret",
        "host = 127.0.0.1 dbname = s3c",
        "Host=127.0.0.1;Password=s3cret",
        " postgresql://ads:s3cret@127.0.0.1/ads",
        '"postgresql://ads:s3cret@127.0.0.1/ads"',
        "\ufeffpostgresql://ads:s3cret@127.0.0.1/ads",
        "STATE=postgresql://ads:s3cret@127.0.0.1/ads",
        "postgresql//ads:s3cret@127.0.0.1/ads",
        "ads:s3cret@127.0.0.1/ads",
        "postgresql://127.0.0.1/ads&password=s3cret",
        "postgresql://127.0.0.1:1?password=s3cret@127.0.0.1",
        "",
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted_or_made_a_folder(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="URL") as refused:
        State(text)
    assert ("s3c" in str(refused.value), list(tmp_path.iterdir())) == (False, [])


def test_a_missing_extra_is_named(database_url, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InputError, match=r"pip install 'silvergrace\[postgres\]'$"):
        State(database_url)
