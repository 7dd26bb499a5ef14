"""Stands in for `pcdet/version.py`, which only OpenPCDet's own build writes."""

__version__ = "0.6.0+0000000"
