"""The replacements for mmdetection's losses.

`patch` runs each class's ``forward`` on the original's instances. So that reads only the attributes which the original
has too, and calls no other method.
"""
