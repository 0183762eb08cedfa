"""No released command, flag, key, default, choice, recipe or variable goes or changes."""

import json

from tests.release.record import interface


def losses(released, present, path=()):
    """What `present` lacks or has changed. It may have more."""
    if not (isinstance(released, dict) and released and isinstance(present, dict)):
        return [] if released == present else [f"{path} was {released} and is {present}"]
    return [
        loss
        for name, value in released.items()
        for loss in losses(value, present.get(name, "gone"), (*path, name))
    ]


def test_the_released_interface_is_whole(release):
    released = json.loads((release / "interface.json").read_text())
    assert len(released["defaults"]) > 100
    assert losses(released, json.loads(json.dumps(interface()))) == []


def test_the_released_python_names_exist():
    import megarl
    import megarl.cli

    assert callable(megarl.cli.main)
    assert megarl.__version__[0].isdigit()
