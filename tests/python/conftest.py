import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import nybble
from fixtures.scripted import write_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A background job ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["cpu", "cuda"], scope="session")
def device(request):
    if request.param == "cuda" and not nybble.has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.fixture(scope="session")
def data():
    """A folder of outside data: golden vectors, published configs and chat templates."""
    folder = os.environ.get("NYBBLE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the outside data that NYBBLE_TEST_DATA names")
    return Path(folder)


@pytest.fixture
def scripted_model(tmp_path):
    """A model folder with known answers, which the test may change."""
    return write_model(tmp_path / "model")
