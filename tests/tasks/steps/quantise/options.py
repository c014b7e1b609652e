"""Options that keep a conversion quick."""

SMALL = {"seq_len": 32, "forward_only": True}
