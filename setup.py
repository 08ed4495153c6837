"""Compiles the codec with mypyc. Everything else about the build is in pyproject.toml."""

import sys
from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup

sources = sorted(str(path) for path in Path("daemon/mlvcd/codec").glob("*.py") if path.stem != "__init__")
# The build environment has only the codec's own dependencies.
checks = ["--follow-imports=silent", "--ignore-missing-imports"]
extensions = mypycify([*checks, *sources], group_name="mlvcd.codec.native")

for extension in extensions:
    # A laptop without a compiler still plays footage, more slowly. A recorder must not be slow.
    extension.optional = sys.platform != "linux"
    if sys.platform == "linux":
        # Without this, GCC inlines nothing across functions of a shared library.
        extension.extra_compile_args = [*extension.extra_compile_args, "-fno-semantic-interposition"]

setup(ext_modules=extensions)
