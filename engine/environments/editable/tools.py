"""The built-in `python` tool needs no code. Add tools of your own here, and list them in `environment.tools`."""
