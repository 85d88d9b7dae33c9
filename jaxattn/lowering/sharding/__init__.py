"""How an op is divided among the devices of a mesh."""
