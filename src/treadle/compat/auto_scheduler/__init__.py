"""`tvm.auto_scheduler`: the plans of `autoschedule` are its states, and the tuner times them."""
