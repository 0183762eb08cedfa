"""verl's and AReaL's commands as recipes, with a verdict for every key."""

from megarl.config.dialects.translation import Translation, translate_arguments, translate_file

__all__ = ["Translation", "translate_arguments", "translate_file"]
