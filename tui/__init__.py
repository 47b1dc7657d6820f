"""The Textual app. It sends commands to a runner, and draws its events and the session's logs."""
