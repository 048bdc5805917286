"""Installs conda-forge's micromamba as PREFIX/bin/micromamba. Usage: install_micromamba.py PREFIX"""

import asyncio
import sys

import rattler  # type: ignore[import-not-found, unused-ignore]


async def install(prefix: str) -> None:
    packages = await rattler.solve(
        ["conda-forge"], ["micromamba==2.9.0"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
