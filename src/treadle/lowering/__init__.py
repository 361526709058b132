"""Lowering: from a schedule to loop IR. Nothing here depends on the target."""
