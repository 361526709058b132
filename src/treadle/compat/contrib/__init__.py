"""The helpers of `tvm.contrib`."""
