"""How a pass is split across the devices of a mesh."""
