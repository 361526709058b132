"""topi on top of `oplib`. Its stages have the names, tags and order that programs look up."""
