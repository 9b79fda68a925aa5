"""Schedules: how each loop pattern runs on each kind of device. None of them knows an operator's name."""
