"""The operators' mathematics, as TVM tensor expressions. Nothing here names a loop order or a vector width."""
