"""The bundled tasks, and the code that makes their students."""
