"""Python runs this in each process that the tests start, as conftest.py puts its folder on their path."""

import gc

# At the default of 700, looking for cycles is a quarter of the time that it takes to import torch and silvergrace.
gc.set_threshold(50_000)
