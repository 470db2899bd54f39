"""The reader of `torch.save` files, which other programs may import."""
