"""The `FUSER_*` environment variables. They are read when something is built, never on a hit."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from concretize.errors import ArgumentError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FUSER_", env_ignore_empty=True, frozen=True)

    target: Literal["auto", "triton"] = "auto"
    matmul: Literal["auto", "generated", "library"] = "auto"
    cache_dir: Path | None = None
    cache_size_mb: NonNegativeInt = 1024
    background_compile: bool = False
    check: bool = False
    log: str = ""
    log_file: Path | None = None


_VARIABLES = tuple(f"FUSER_{name.upper()}" for name in Settings.model_fields)


@lru_cache(maxsize=1)
def _parse(values: tuple[str | None, ...]) -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        name = f"FUSER_{str(problem['loc'][0]).upper()}"
        raise ArgumentError(f"{name} is {problem['input']!r}: {problem['msg']}.") from None


def settings() -> Settings:
    return _parse(tuple(map(os.environ.get, _VARIABLES)))
