"""Streaming kernels for the common calls of an entry, in which each operand has a known type and layout.

Their loops have 32-bit indices, no branch on an operand, and several loads in flight.
"""
