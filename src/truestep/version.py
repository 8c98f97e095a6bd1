__version__ = "0.1.0"

LIGHTNING_VERSION = "2.6.6"
"""The Lightning release whose interface and checkpoint keys truestep follows."""
