"""The server, which needs the extra `serve`."""
