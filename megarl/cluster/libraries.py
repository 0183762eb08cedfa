"""What this node has installed."""

import importlib.metadata


def installed_version(library: str) -> str:
    """A library's version, without a suffix such as +cu130. Empty if it is absent."""
    try:
        return importlib.metadata.version(library).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return ""
