"""The one path of every call: admit, encode, run, decode."""
