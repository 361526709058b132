"""The passes of `build`, one to a file. `treadle.lowering.pipeline` lists them."""
