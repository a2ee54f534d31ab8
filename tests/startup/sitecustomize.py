"""Python runs this in each process that the tests start, as conftest.py puts its folder on their path.

Left to its defaults, the search for cycles takes a third of a process that loads a model and answers a request.
"""

import atexit
import gc
import sys

USUAL, WHILE_IMPORTING = 50_000, 500_000


def wait_for_the_imports(phase, _):
    """Leaves out one collection once torch is there, as it and what follows it make many objects and little garbage."""
    if phase == "start" and gc.get_threshold()[0] == WHILE_IMPORTING:
        gc.freeze()
        gc.set_threshold(USUAL)
        gc.callbacks.remove(wait_for_the_imports)
    elif phase == "stop" and "torch" in sys.modules:
        gc.set_threshold(WHILE_IMPORTING)


gc.set_threshold(USUAL)
if __name__ == "sitecustomize":  # conftest.py runs this too, when torch has been imported
    gc.callbacks.append(wait_for_the_imports)
atexit.register(gc.freeze)
