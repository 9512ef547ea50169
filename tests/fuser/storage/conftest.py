import pytest

import fuser
from fuser.settings import settings
from fuser.storage.disk import disk_cache


@pytest.fixture
def cache_in(monkeypatch, _isolated):
    """Turns the disk cache on in a folder, as a new process would find it."""

    def use(folder, megabytes=64):
        monkeypatch.setenv("FUSER_CACHE_DIR", str(folder))
        monkeypatch.setenv("FUSER_CACHE_SIZE_MB", str(megabytes))
        fuser.reset()
        return disk_cache(settings())

    return use


@pytest.fixture
def cache(cache_in, tmp_path):
    return cache_in(tmp_path / "cache")
