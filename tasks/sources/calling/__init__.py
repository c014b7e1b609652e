"""Making and calling a user's model in its own framework, which readers and the reference both do.

Validation can't see a mistake here, since it would be on both sides. So this package only names a
call's inputs and outputs, and neither changes a weight nor lowers an op.
"""
