"""`python -m fuser cache`"""

import argparse
from collections import Counter

from concretize.errors import ArgumentError
from fuser.service.targets import runnable_targets
from fuser.settings import settings
from fuser.storage.bundles import export_bundle, import_bundle
from fuser.storage.disk import DiskCache, disk_cache
from fuser.storage.entries import maker_of


def _kernels(count: int) -> str:
    return f"{count:,} kernel{'' if count == 1 else 's'}"


def _makers() -> set[str]:
    return {maker_of(target) for target in runnable_targets()}


def summary(cache: DiskCache) -> str:
    sizes = cache.sizes()
    cap = f"of {cache.capacity >> 20:,} MB" if cache.capacity else "(off: FUSER_CACHE_SIZE_MB is 0)"
    return f"{_kernels(len(sizes))}, {sum(sizes.values()) / 2**20:.1f} MB {cap}"


def _info(cache: DiskCache, arguments: argparse.Namespace) -> None:
    keys = cache.sizes()
    makers = _makers() if keys else set()
    kinds: Counter[str] = Counter()
    for key in keys:
        if found := cache.read(key):
            usable = "" if found[0].maker in makers else ", for other hardware or versions"
            kinds[ascii(found[0].target)[1:-1] + usable] += 1
        else:
            kinds["damaged or not private"] += 1
    print(f"{cache.root}: {summary(cache)}")
    for kind, count in sorted(kinds.items()):
        print(f"{count:>8,}  {kind}")


def _clear(cache: DiskCache, arguments: argparse.Namespace) -> None:
    print(f"Removed {_kernels(cache.clear())} from {cache.root}.")


def _export(cache: DiskCache, arguments: argparse.Namespace) -> None:
    print(f"Exported {_kernels(export_bundle(cache, arguments.bundle))} to {arguments.bundle}.")


def _import(cache: DiskCache, arguments: argparse.Namespace) -> None:
    if not cache.capacity:
        raise ArgumentError("the disk cache is off, since FUSER_CACHE_SIZE_MB is 0.")
    added, present, skipped = import_bundle(cache, arguments.bundle, _makers())
    print(
        f"Imported {_kernels(added)} into {cache.root}; {present:,} already there; "
        f"{skipped:,} skipped as made for other hardware or versions."
    )


_ACTIONS = {
    "info": (_info, "print the cache's folder, size and kernels"),
    "clear": (_clear, "remove the cache's own files, and no others"),
    "export": (_export, "write every kernel to one bundle"),
    "import": (_import, "add a bundle's kernels that can run here; they are code, so trust it"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "FUSER_CACHE_DIR names the folder, and FUSER_CACHE_SIZE_MB its cap."
    actions = parser.add_subparsers(dest="action", required=True)
    for name, (_, text) in _ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        if name in ("export", "import"):
            action.add_argument("bundle", metavar="BUNDLE", help="the bundle's path")


def run(arguments: argparse.Namespace) -> None:
    _ACTIONS[arguments.action][0](disk_cache(settings()), arguments)
