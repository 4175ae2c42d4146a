from functools import cache

import pytest

from tests.images.vision_models import TinyVisionModel
from tests.serve.conftest import serve  # noqa: F401


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    """vision(name) is a tiny random model of one of vision_models.py's families."""
    return cache(lambda name="idefics3": TinyVisionModel(tmp_path_factory.mktemp(name), name))
