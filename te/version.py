"""The release number, which packaging and tuning records both read."""

__version__ = "0.1.0"
