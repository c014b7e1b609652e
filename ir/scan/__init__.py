"""Finding a module's large constants without parsing it or holding them in memory."""
