"""Install conda-forge packages into a folder: `conda_install.py [--no-deps] PREFIX SPEC...`."""

import argparse
import asyncio
import os

import rattler


async def install(prefix: str, specs: list[str], *, with_dependencies: bool) -> None:
    if with_dependencies:
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
    else:
        found = await rattler.Gateway().query(
            ["conda-forge"], [rattler.Platform.current(), "noarch"], specs, recursive=False
        )
        by_build = sorted((r for subdir in found for r in subdir), key=lambda r: r.build_number)
        records = list({r.name.normalized: r for r in by_build}.values())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-deps", action="store_true", help="only the named packages")
    parser.add_argument("prefix")
    parser.add_argument("specs", nargs="+")
    args = parser.parse_args()
    asyncio.run(install(args.prefix, args.specs, with_dependencies=not args.no_deps))
    # rattler's worker threads can crash the interpreter's shutdown; everything is on disk by now.
    os._exit(0)


if __name__ == "__main__":
    main()
