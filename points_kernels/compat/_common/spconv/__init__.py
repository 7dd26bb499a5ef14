"""What spconv 1.x and 2 share, along with mmcv's copy of the former."""
