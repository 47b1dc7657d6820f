"""The subcommands of `tiller`."""
