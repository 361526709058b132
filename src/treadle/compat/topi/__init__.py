"""A small topi. Its stages have the names, tags and order that programs look them up by."""
