"""Prometheus exporter for the rollout dumps of RL training runs."""

__version__ = "0.1.0"
