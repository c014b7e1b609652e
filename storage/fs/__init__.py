"""Files on a disk, in an object store or on the hub."""
