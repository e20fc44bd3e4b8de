"""Continuous batching: a scheduler, a model runner and an output processor."""
