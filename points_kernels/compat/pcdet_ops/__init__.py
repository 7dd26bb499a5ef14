"""OpenPCDet 0.6's compiled modules, under the Python wrappers of the user's own checkout.

Every function takes its arguments by position, and writes its results into tensors that the caller allocates.
"""
