import pytest

import fuser


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.fuser"


@pytest.fixture
def exported(path):
    """Exports a plain function, and loads it with nothing left in memory."""

    def export(function, *args, **kwargs):
        fuser.export(fuser.jit(function), path, *args, **kwargs)
        fuser.reset()
        return fuser.load(path)

    return export
