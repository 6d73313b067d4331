import pytest


@pytest.fixture
def provider():
    return "torch"
