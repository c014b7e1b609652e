"""The devices that we compile for. Importing these loads no compiler."""
