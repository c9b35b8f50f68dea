"""Which release this is. It has a module of its own, so that no module has to import the package's root."""

from importlib.metadata import version

__version__ = version("ortserve")
