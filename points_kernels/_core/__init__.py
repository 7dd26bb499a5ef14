"""Internal: argument checks, the dtype policy, op definition, and every use of a private torch name."""
