"""Build entry point; the package's metadata is in pyproject.toml."""

import setuptools

setuptools.setup()
