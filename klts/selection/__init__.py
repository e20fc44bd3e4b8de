"""Draws candidates in rounds, and keeps those that are supported, relevant and unlike each other."""
