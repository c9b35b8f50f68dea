"""The models of a server: each one's supervisor, and the snapshot that requests read."""
