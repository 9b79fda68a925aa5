"""The bits of a loss entry's ``label_rules``, and a value of ``counted``. Bundles and C programs depend on these."""

#: A label that equals ``ignore_index`` is ignored.
IGNORE_INDEX = 1
#: So is any label below 0.
IGNORE_NEGATIVE = 2
#: For the sigmoid losses: a class label below 0 that is not ignored is background.
NEGATIVE_IS_BACKGROUND = 4
#: A class label out of range makes its row NaN, as it always does on a device, and does not end the call.
NAN_OUT_OF_RANGE = 8

#: Dense labels are counted on the way, which saves a pass over them. The count then divides only the reduced loss, and
#: ``normalizer`` all else.
COUNT_LATE = 2
