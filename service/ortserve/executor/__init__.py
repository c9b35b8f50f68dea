"""Rows in, outputs out: one bundle's queues and streams, on its devices."""
