import pytest

from tests.integrations import models


@pytest.fixture
def saved(tmp_path_factory):
    """Builds one of `models.CONFIGS`, and saves it where `model.name_or_path` says."""

    def save(kind, **overrides):
        model = models.build(kind, **overrides)
        model.name_or_path = str(tmp_path_factory.mktemp(kind))
        model.save_pretrained(model.name_or_path)
        return model

    return save
