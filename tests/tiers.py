"""Tests that `make test` leaves out to stay quick, and that `make test-all` runs."""

import os

import pytest

RUNS_SLOW = os.environ.get("TERRAZZO_TEST_SLOW") == "1"
slow = pytest.mark.skipif(not RUNS_SLOW, reason="slow: set TERRAZZO_TEST_SLOW=1")
