"""The generated model and tasks behind the recipes that need no files."""
