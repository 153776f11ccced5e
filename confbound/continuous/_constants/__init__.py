"""Proved `Constants`, from a system's code on a box or from a network's weights."""
