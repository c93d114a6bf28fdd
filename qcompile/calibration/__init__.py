"""Choosing codes and formats from what a model computes on sample inputs."""
