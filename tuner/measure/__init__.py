"""Compiling, checking and timing candidates, in processes that may crash or be killed."""
