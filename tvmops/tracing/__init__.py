"""What follows a call besides running it: autograd, compilers, prepared calls, recording and rehearsal."""
