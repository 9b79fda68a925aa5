"""Time operators beside their peers."""
