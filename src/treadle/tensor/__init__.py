"""What users declare: axes, tensors, operations and reducers."""
