"""Sizes that depend on data, branches and loops: what lies between the segments of an engine."""
