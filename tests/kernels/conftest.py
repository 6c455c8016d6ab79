import pytest

import shark_tk as tk
from tests.devices import device_for


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """Runs a test with its launches on the CPU, and on a GPU."""
    with tk.gen.LaunchContext(device=(chosen := device_for(request.param))):
        yield chosen.kind
