"""Maps folders into the wheel; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["megarl*", "megatron_patches*"]), "megarl.recipes"],
    package_dir={"megarl.recipes": "configs"},
    package_data={"megarl": ["py.typed"], "megarl.recipes": ["*.yaml"]},
)
