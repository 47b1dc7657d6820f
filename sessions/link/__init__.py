"""Commands and events, and the socket that carries them to a run in another process."""
