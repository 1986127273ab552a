"""Capture a torch callable as a graph, and replay it."""
