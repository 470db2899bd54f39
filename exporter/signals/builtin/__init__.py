"""The built-in signals. Each `Signal` in a module of this package is found by the registry."""
