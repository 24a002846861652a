"""Whole networks: from a graph of operators to an engine."""
