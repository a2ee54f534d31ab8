"""The console in Chromium, behind a proxy that serves it under a path prefix.

Every test also fails on an error in the browser's log, on text that became markup, and on a call to another origin.
They are gathered here from `panels/` to share one host and one browser, since a file is the unit of a parallel run.
"""

# ruff: noqa: F403

import pytest

from tests.serving.console.panels.catalog import *
from tests.serving.console.panels.experiments import *
from tests.serving.console.panels.page import *
from tests.serving.console.panels.pauses import *
from tests.serving.console.panels.replicas import *
from tests.serving.console.panels.requests import *
from tests.serving.console.panels.traffic import *
from tests.serving.console.panels.versions import *

pytestmark = pytest.mark.slow
