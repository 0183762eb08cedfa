"""Maps folders into the wheel; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = {"megarl.recipes": "configs", "megarl.launch": "launch"}

setup(
    packages=[*find_packages(include=["megarl*", "megatron_patches*"]), *FOLDERS],
    package_dir=FOLDERS,
    package_data={
        "megarl": ["py.typed"],
        "megarl.recipes": ["*.yaml"],
        "megarl.launch": ["*.sh", "*.sbatch"],
    },
)
