"""Reads `torch.save` files without torch, and without running anything that they name."""
