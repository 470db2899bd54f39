"""How each run is doing: snapshots of its newest steps, its shifts, and the one verdict."""
