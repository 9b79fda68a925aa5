"""The operators' mathematics, as TVM tensor expressions. Nothing here names a loop order, a width or a target."""
